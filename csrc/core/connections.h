// The process's table of communicators, and the buffers that go with them.
#pragma once

#include <array>
#include <chrono>
#include <map>
#include <memory>

#include "core/call.h"
#include "core/staging.h"
#include "core/timeline.h"

namespace trtc {

TRTC_EXPORT ncclUniqueId make_unique_id();
TRTC_EXPORT int nccl_version();

// Collective over `ranks`, on the current device. Does nothing if they are already connected.
TRTC_EXPORT void connect(const Ranks& ranks, int32_t position, const ncclUniqueId& id,
                         std::chrono::milliseconds timeout);
// Runs what was compiled for `compiled` on the communicator of `actual`.
TRTC_EXPORT void assign(const Ranks& compiled, const Ranks& actual);
TRTC_EXPORT void set_timeout(std::chrono::milliseconds timeout);
// Also sets the time-out. For a process whose collectives are not ours, and which so connects no group.
TRTC_EXPORT void start_watchdog(std::chrono::milliseconds timeout);
// Frees everything. Throws, and frees nothing, while a CUDA graph that holds a collective is alive.
TRTC_EXPORT void disconnect();
// Like disconnect, but waits for no peer.
TRTC_EXPORT void abandon();

TRTC_EXPORT ReservationId new_reservation();
// Gives a slot memory, in place of what it had. With `window_of`, memory that can be that group's window.
TRTC_EXPORT void allocate_slot(ReservationId reservation, int32_t slot, size_t bytes, const Ranks* window_of);
// Collective. False where the group has no symmetric memory.
TRTC_EXPORT bool register_window(ReservationId reservation, int32_t slot);
// Makes a window the mailboxes of the fused all-reduce; false where that kernel cannot serve the group. If all ranks
// succeed, they go on to test_mailboxes. Unless that passes, all must allocate the slot anew.
TRTC_EXPORT bool open_mailboxes(ReservationId reservation, int32_t slot);
// Has the reservation's exchanges travel on the communicator of `actual`, in which the rank that was compiled as
// `compiled[i]` has position `positions[i]`. Their peers must choose the same communicator.
TRTC_EXPORT void set_p2p_communicator(ReservationId reservation, const Ranks& actual, const Ranks& compiled,
                                      const std::vector<int32_t>& positions);
// Whether that was done for the reservation of the current call.
TRTC_EXPORT bool has_p2p_communicator();
// False while a CUDA graph may hold the reservation's addresses, and after a failure, when work may be stuck on them.
TRTC_EXPORT bool can_release(ReservationId reservation);
// Waits for the device, and frees the slots. NCCL places a new window by those that exist, so all ranks of a group
// must release the same windows in the same order.
TRTC_EXPORT void release_slots(ReservationId reservation, const std::vector<int32_t>& slots);

// How many collectives have been launched or captured on this route since the process connected.
TRTC_EXPORT uint64_t launches_on(Route route);
// The same for a group, by its ranks in this job; 0 if it has no communicator.
TRTC_EXPORT uint64_t launches_in(const Ranks& actual);
// The messages to and from a compiled rank, on the communicator that carries the reservation's exchanges.
TRTC_EXPORT uint64_t messages_with(ReservationId reservation, int32_t rank);

// Exists from the first connect until disconnect. Every member needs a Claim.
class Connections {
 public:
  static Connections* current();
  explicit Connections(int device) : device(device), watchdog(device), timeline(watchdog) {}

  // The communicator for what was compiled for these ranks, or null.
  Communicator* find(const Ranks& compiled) const;
  // The reservation, if it has a communicator for exchanges; else null.
  const Reservation* with_p2p(ReservationId reservation) const;
  Reservation& reservation(ReservationId id);
  Slot& slot(ReservationId reservation, int32_t number);
  void note_capture_of(ReservationId reservation);
  bool is_intact() const;
  void require_current_device() const;

  const int device;
  Watchdog watchdog;
  Timeline timeline;
  std::map<Ranks, std::unique_ptr<Communicator>> communicators;
  std::map<Ranks, Communicator*> assigned;
  std::map<ReservationId, Reservation> reservations;
  std::array<uint64_t, 4> launches_by_route{};
  SelfTests self_tests;
};

}  // namespace trtc
