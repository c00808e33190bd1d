// One call of a model: who may launch, with which buffers, and who hears of a failure.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>
#include <optional>
#include <string>

#include "core/export.h"

namespace trtc {

using ReservationId = int64_t;
constexpr ReservationId kNoReservation = 0;

// NCCL allows one thread at a time on a device, and ranks could not agree on an order between two.
// So a second thread gets an Error rather than a turn. One thread may nest claims.
class Claim {
 public:
  Claim() { acquire(); }
  ~Claim() { release(); }
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;

  static void acquire();
  static void release() noexcept;
};

// Holds the claim for this thread until end_call, which returns the call's first failure. Calls nest.
TRTC_EXPORT void begin_call(ReservationId reservation);
TRTC_EXPORT std::optional<std::string> end_call();

// Names the stream that the current call begins and ends on, so that a graph of the call is timed as a whole and not
// collective by collective. With `has_unseen_collectives`, the call is timed even if it launches nothing through us, as
// with TensorRT's own layers, or an engine that replays a graph of its own.
TRTC_EXPORT void watch_call(cudaStream_t stream, bool has_unseen_collectives);

// Changes with each begin_call; 0 outside a call.
TRTC_EXPORT uint64_t current_call() noexcept;
ReservationId current_reservation() noexcept;
bool current_call_failed() noexcept;

// For code that cannot throw: logs the failure and keeps it for end_call.
TRTC_EXPORT void report_failure(const char* message) noexcept;

// For a host that ignores the status of enqueue, and would hand out unwritten outputs.
TRTC_EXPORT void end_process_on_unchecked_failure(bool enabled) noexcept;
constexpr int kUncheckedFailureExitStatus = 71;

}  // namespace trtc
