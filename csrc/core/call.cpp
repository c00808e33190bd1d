#include "core/call.h"

#include <atomic>
#include <cstdlib>
#include <vector>

#include "core/connections.h"

namespace trtc {
namespace {

struct Call {
  uint64_t number;
  ReservationId reservation;
  std::optional<std::string> failure;
};

std::atomic<bool> claimed{false};
std::atomic<bool> unchecked_failure_is_fatal{false};
uint64_t calls_begun = 0;  // Guarded by the claim.

// Plain data, so that a launch never runs a thread-local constructor.
thread_local int claim_depth = 0;
thread_local Call* innermost = nullptr;

// Guarded by the claim, so it holds one thread's calls.
std::vector<Call> calls;

}  // namespace

void Claim::acquire() {
  if (claim_depth == 0 && claimed.exchange(true, std::memory_order_acquire)) {
    fail("another thread is using this process's communicators; run distributed models from one thread at a time");
  }
  ++claim_depth;
}

void Claim::release() noexcept {
  if (--claim_depth == 0) claimed.store(false, std::memory_order_release);
}

void begin_call(ReservationId reservation) {
  const Claim while_pushing;
  innermost = &calls.emplace_back(Call{++calls_begun, reservation, std::nullopt});
  Claim::acquire();
}

void watch_call(cudaStream_t stream, bool has_unseen_collectives) try {
  if (!innermost) fail("no call has begun on this thread");
  Connections* connections = Connections::current();
  if (!connections) return;
  if (has_unseen_collectives) connections->require_current_device();
  connections->timeline.watch_call(stream, has_unseen_collectives);
} catch (const Error& error) {
  if (innermost) report_failure(error.what());
  throw;
}

std::optional<std::string> end_call() {
  if (!innermost) fail("no call has begun on this thread");
  try {
    if (Connections* connections = Connections::current()) connections->timeline.end_call();
  } catch (const Error& error) {
    report_failure(error.what());
  }
  std::optional<std::string> failure = std::move(innermost->failure);
  calls.pop_back();
  innermost = calls.empty() ? nullptr : &calls.back();
  Claim::release();
  return failure;
}

uint64_t current_call() noexcept { return innermost ? innermost->number : 0; }

ReservationId current_reservation() noexcept { return innermost ? innermost->reservation : kNoReservation; }

bool current_call_failed() noexcept { return innermost && innermost->failure; }

void report_failure(const char* message) noexcept {
  if (current_call_failed()) return;
  log_error(message);
  if (innermost) {
    innermost->failure = message;
  } else if (unchecked_failure_is_fatal) {
    log_error(
        "Nothing checks this call for errors, so its outputs would be garbage. Ending the process. "
        "Pass the module to trt_collectives.connect() to get an exception instead.");
    std::_Exit(kUncheckedFailureExitStatus);
  }
}

void end_process_on_unchecked_failure(bool enabled) noexcept { unchecked_failure_is_fatal = enabled; }

}  // namespace trtc
