#include "core/connections.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <thread>

namespace trtc {
namespace {

// Not destroyed at exit: NCCL would wait there for peers and for CUDA graphs that are still alive.
Connections* connections = nullptr;
pid_t connected_process = 0;
ReservationId reservations_made = kNoReservation;

void stop_watchdog_at_exit() {
  // A forked child has the object but not the thread.
  if (connections && getpid() == connected_process) connections->watchdog.stop();
}

Connections& open_connections() {
  if (!connections) {
    int device = 0;
    TRTC_CHECK(cudaGetDevice, &device);
    connections = new Connections(device);
    connected_process = getpid();
    // Registered after CUDA's own handler, so it runs before that one.
    [[maybe_unused]] static const int registered = std::atexit(stop_watchdog_at_exit);
  }
  connections->require_current_device();
  return *connections;
}

Communicator& communicator_of(const Connections& all, const Ranks& actual) {
  const auto found = all.communicators.find(actual);
  if (found == all.communicators.end()) fail(describe(actual), " is not connected");
  return *found->second;
}

void require_no_live_graphs() {
  // CUDA tells us of a graph's end from a thread of its own, a moment later.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::milliseconds(500);
  while (Timeline::live_graphs() > 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      fail("cannot disconnect: ", Timeline::live_graphs(),
           " CUDA graph(s) still hold collectives, and NCCL would wait for them forever. Destroy them first");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void close_connections(bool with_peers) {
  const Claim claim;
  if (!connections) return;
  connections->require_current_device();

  auto& communicators = connections->communicators;
  bool is_drained = false;
  // After a failure, work may be stuck on any group, and only an abort releases it.
  if (connections->is_intact()) {
    const Watchdog::Blocking timed(connections->watchdog, {"disconnect"});
    is_drained = cudaDeviceSynchronize() == cudaSuccess;
  }
  // Only now, because CUDA lets go of a destroyed graph once its launches have been synchronized.
  require_no_live_graphs();
  {
    const Watchdog::Blocking timed(connections->watchdog, {"disconnect"});
    if (!is_drained || !with_peers) {
      for (auto& entry : communicators) entry.second->mark_broken();
    }
    connections->watchdog.stop_polling_errors();
    for (auto& entry : communicators) entry.second->abort_if_broken();
    connections->reservations.clear();
    // Peers meet inside each destruction, so all take the groups in the table's order.
    for (auto& entry : communicators) entry.second->close();
  }
  connections->watchdog.stop();
  delete connections;
  connections = nullptr;
}

}  // namespace

Connections* Connections::current() { return connections; }

Communicator* Connections::find(const Ranks& compiled) const {
  if (const auto other = assigned.find(compiled); other != assigned.end()) return other->second;
  const auto own = communicators.find(compiled);
  return own == communicators.end() ? nullptr : own->second.get();
}

const Reservation* Connections::with_p2p(ReservationId reservation) const {
  const auto entry = reservations.find(reservation);
  return entry != reservations.end() && entry->second.p2p ? &entry->second : nullptr;
}

Reservation& Connections::reservation(ReservationId id) {
  const auto found = reservations.find(id);
  if (found == reservations.end()) fail("reservation ", id, " does not exist");
  return found->second;
}

Slot& Connections::slot(ReservationId reservation, int32_t number) {
  if (const auto entry = reservations.find(reservation); entry != reservations.end()) {
    auto& slots = entry->second.slots;
    if (const auto found = slots.find(number); found != slots.end()) return found->second;
  }
  fail("staging buffer ", number, " is not reserved; pass the module to trt_collectives.connect()");
}

void Connections::note_capture_of(ReservationId reservation) {
  if (const auto entry = reservations.find(reservation); entry != reservations.end()) entry->second.was_captured = true;
}

bool Connections::is_intact() const {
  return std::none_of(communicators.begin(), communicators.end(), [](auto& entry) { return entry.second->broken(); });
}

void Connections::require_current_device() const {
  int current = 0;
  TRTC_CHECK(cudaGetDevice, &current);
  if (current != device) fail("the current device is ", current, ", but this process connected on device ", device);
}

ncclUniqueId make_unique_id() {
  ncclUniqueId id;
  TRTC_CHECK(ncclGetUniqueId, &id);
  return id;
}

int nccl_version() {
  int version = 0;
  TRTC_CHECK(ncclGetVersion, &version);
  return version;
}

void connect(const Ranks& ranks, int32_t position, const ncclUniqueId& id, std::chrono::milliseconds timeout) {
  validate_membership(ranks, position);
  const Claim claim;
  Connections& all = open_connections();
  set_timeout(timeout);
  if (const auto known = all.communicators.find(ranks); known != all.communicators.end()) {
    if (known->second->position() == position) return;
    fail(describe(ranks), " is already connected at position ", known->second->position());
  }
  const Watchdog::Blocking timed(all.watchdog, {"connect", &ranks});
  const auto number = static_cast<uint16_t>(all.communicators.size());
  auto communicator = std::make_unique<Communicator>(ranks, position, id, number);
  all.watchdog.poll_errors_of(*(all.communicators[ranks] = std::move(communicator)));
}

void assign(const Ranks& compiled, const Ranks& actual) {
  const Claim claim;
  if (compiled.size() != actual.size()) {
    fail("what was compiled for ", describe(compiled), " cannot run on ", describe(actual), ", which has another size");
  }
  Connections& all = open_connections();
  Communicator& target = communicator_of(all, actual);
  all.assigned[compiled] = &target;
}

void set_timeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) fail("the time-out must be positive");
  const Claim claim;
  if (connections) connections->watchdog.set_timeout(timeout);
}

void start_watchdog(std::chrono::milliseconds timeout) {
  const Claim claim;
  open_connections();
  set_timeout(timeout);
}

void disconnect() { close_connections(/*with_peers=*/true); }

void abandon() { close_connections(/*with_peers=*/false); }

ReservationId new_reservation() {
  const Claim claim;
  open_connections().reservations.try_emplace(++reservations_made);
  return reservations_made;
}

void allocate_slot(ReservationId reservation, int32_t slot, size_t bytes, const Ranks* window_of) {
  const Claim claim;
  Connections& all = open_connections();
  auto& slots = all.reservation(reservation).slots;
  slots.erase(slot);
  slots.try_emplace(slot, bytes, window_of ? &communicator_of(all, *window_of) : nullptr);
}

bool register_window(ReservationId reservation, int32_t slot) {
  const Claim claim;
  Connections& all = open_connections();
  const Watchdog::Blocking timed(all.watchdog, {"the registration of a window"});
  return all.slot(reservation, slot).register_window();
}

bool open_mailboxes(ReservationId reservation, int32_t slot) {
  const Claim claim;
  Connections& all = open_connections();
  return all.slot(reservation, slot).open_mailboxes(all.watchdog.alarm());
}

void set_p2p_communicator(ReservationId reservation, const Ranks& actual, const Ranks& compiled,
                          const std::vector<int32_t>& positions) {
  const Claim claim;
  Connections& all = open_connections();
  Communicator& p2p = communicator_of(all, actual);
  if (compiled.size() != positions.size()) fail("each rank needs one position");
  std::map<int32_t, int32_t> by_rank;
  for (size_t i = 0; i < compiled.size(); ++i) {
    validate_membership(actual, positions[i]);
    by_rank[compiled[i]] = positions[i];
  }
  Reservation& owner = all.reservation(reservation);
  owner.p2p = &p2p;
  owner.p2p_positions = std::move(by_rank);
}

bool has_p2p_communicator() {
  const Claim claim;
  return connections && connections->with_p2p(current_reservation());
}

bool can_release(ReservationId reservation) {
  const Claim claim;
  Connections& all = open_connections();
  return all.is_intact() && !(all.reservation(reservation).was_captured && Timeline::live_graphs() > 0);
}

void release_slots(ReservationId reservation, const std::vector<int32_t>& slots) {
  const Claim claim;
  if (!can_release(reservation)) fail("the buffers of reservation ", reservation, " may still be in use");
  const Watchdog::Blocking timed(connections->watchdog, {"the release of buffers"});
  check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  auto& held = connections->reservation(reservation).slots;
  for (const int32_t slot : slots) held.erase(slot);
  if (held.empty()) connections->reservations.erase(reservation);
}

uint64_t launches_in(const Ranks& actual) {
  const Claim claim;
  return connections && connections->communicators.count(actual) ? communicator_of(*connections, actual).launches() : 0;
}

uint64_t messages_with(ReservationId reservation, int32_t rank) {
  const Claim claim;
  const Reservation* owner = connections ? connections->with_p2p(reservation) : nullptr;
  if (!owner || !owner->p2p_positions.count(rank)) return 0;
  return owner->p2p->messages_with(owner->p2p_positions.at(rank));
}

uint64_t launches_on(Route route) {
  const Claim claim;
  return connections ? connections->launches_by_route[static_cast<size_t>(route)] : 0;
}

}  // namespace trtc
