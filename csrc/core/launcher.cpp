#include "core/launcher.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>

#include "core/connections.h"
#include "kernels/all_reduce.h"
#include "kernels/sum_pieces.h"

namespace trtc {
namespace {

constexpr const char* kNotConnected = "the group is not connected; call trt_collectives.connect() first";

size_t aligned(size_t bytes) { return (bytes + kStagingAlignment - 1) / kStagingAlignment * kStagingAlignment; }

void copy(const void* to, const void* from, size_t bytes, cudaStream_t stream) {
  if (bytes > 0) TRTC_CHECK(cudaMemcpyAsync, const_cast<void*>(to), from, bytes, cudaMemcpyDeviceToDevice, stream);
}

// A graph that lacks a collective would be replayed with no further word, and give unwritten outputs.
void spoil_capture(cudaStream_t stream) noexcept {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (cudaStreamIsCapturing(stream, &status) != cudaSuccess || status != cudaStreamCaptureStatusActive) return;
  // Not allowed during a capture, so it invalidates the capture.
  cudaStreamQuery(stream);
  cudaGetLastError();
}

// A range on this thread, in Nsight and other profilers. Without one attached it costs a branch.
struct ProfiledRange {
  explicit ProfiledRange(const std::string& name) { nvtxRangePushA(name.c_str()); }
  ~ProfiledRange() { nvtxRangePop(); }
};

std::string range_name_of(const Collective& collective) {
  std::string name(name_of(collective.kind));
  if (collective.phase != Phase::Whole) name.append(".").append(name_of(collective.phase));
  return collective.source.empty() ? name : name + " at " + collective.source;
}

}  // namespace

Launcher::Launcher(Collective collective, size_t operand_count)
    : collective_(std::move(collective)),
      through_window_(collective_),
      range_name_(range_name_of(collective_)),
      operands_(operand_count),
      staged_(operand_count),
      extras_(collective_.epilogue.extra_count()),
      kept_(collective_.epilogue.kept_count()) {
  collective_.validate();
  if (operand_count == 0) fail("a collective needs at least one tensor");
  const size_t peers = collective_.sends_to.size() + collective_.receives_from.size();
  if (collective_.kind == Kind::Exchange && peers != operand_count) {
    fail("an exchange with ", peers, " peers cannot have ", operand_count, " tensors");
  }
  if (operand_count > 1 && (collective_.strategy == Strategy::Fused || !collective_.epilogue.empty())) {
    fail("a fused all-reduce takes one tensor, not ", operand_count);
  }
  if (collective_.strategy == Strategy::CopyEngine && collective_.reduces()) through_window_.kind = Kind::AllToAll;
}

void Launcher::launch(cudaStream_t stream) try {
  const ProfiledRange range(range_name_);
  const Claim claim;
  Connections* connections = Connections::current();
  if (!connections) fail(kNotConnected);
  Communicator& communicator = checked_communicator(*connections);
  const Lane lane = connections->timeline.lane_of(stream);
  const Route route = run(*connections, communicator, lane);
  if (lane.capture && collective_.slot >= 0) connections->note_capture_of(current_reservation());
  if (collective_.phase != Phase::Wait) ++connections->launches_by_route[static_cast<size_t>(route)];
} catch (const Error& error) {
  spoil_capture(stream);
  fail(describe(Activity{name_of(collective_.kind), &collective_.ranks, collective_.serial}), ": ", error.what());
}

Communicator& Launcher::checked_communicator(const Connections& connections) {
  if (current_call_failed()) fail("an earlier collective of this call failed");
  Communicator& communicator =
      collective_.kind == Kind::Exchange ? p2p_communicator(connections) : communicator_of_group(connections);
  if (communicator.broken()) fail("the communicator failed earlier; disconnect and connect again on every rank");
  connections.require_current_device();
  for (const Operand& operand : operands_) collective_.validate(operand);
  return communicator;
}

Communicator& Launcher::communicator_of_group(const Connections& connections) const {
  Communicator* communicator = connections.find(collective_.ranks);
  if (!communicator) fail(kNotConnected);
  if (communicator->position() != collective_.position) {
    fail("this was compiled for position ", collective_.position, " of the group, but this rank has position ",
         communicator->position());
  }
  return *communicator;
}

// Also gives each operand its peer there.
Communicator& Launcher::p2p_communicator(const Connections& connections) {
  const Reservation* reservation = connections.with_p2p(current_reservation());
  if (!reservation) fail("its peers are not connected; pass the module to trt_collectives.connect()");
  const auto position_in_p2p = [&](int32_t position) {
    const auto found = reservation->p2p_positions.find(collective_.ranks[position]);
    if (found == reservation->p2p_positions.end()) {
      fail("rank ", collective_.ranks[position], " is not in ", describe(reservation->p2p->ranks()));
    }
    return found->second;
  };
  if (position_in_p2p(collective_.position) != reservation->p2p->position()) {
    fail("this was compiled for rank ", collective_.ranks[collective_.position], ", which is another one");
  }
  for (size_t i = 0; i < operands_.size(); ++i) operands_[i].peer = position_in_p2p(collective_.peer_of(i));
  return *reservation->p2p;
}

template <typename Launch>
void Launcher::issue(Connections& connections, Communicator& communicator, const Lane& lane, cudaEvent_t done,
                     Launch launch) {
  const Activity activity{name_of(collective_.kind), &communicator.ranks(), collective_.serial};
  try {
    connections.timeline.follow_last(lane);
    {
      const Watchdog::Blocking timed(connections.watchdog, activity);
      launch();
    }
    if (collective_.kind != Kind::Exchange) communicator.count_launch();
    connections.timeline.append(lane, activity, done);
  } catch (const Error&) {
    communicator.mark_broken();
    throw;
  }
}

Route Launcher::run(Connections& connections, Communicator& communicator, const Lane& lane) {
  const bool is_fused = collective_.strategy == Strategy::Fused;
  if (!is_fused && collective_.epilogue.empty()) return run_in_nccl(connections, communicator, lane);

  BoundEpilogue epilogue = bind(collective_.epilogue, operands_[0], extras_.data(), kept_.data());
  if (is_fused) {
    if (const std::optional<Route> route = run_fused(connections, communicator, lane, epilogue)) return *route;
  }
  // Only by what connecting has found, since the test allocates and synchronizes.
  if (epilogue.step_count > 0 && connections.self_tests.epilogue_fault) require_right_epilogue();
  const Route route = run_in_nccl(connections, communicator, lane);
  epilogue.input = epilogue.output;
  if (epilogue.step_count > 0) apply_epilogue(epilogue, lane.stream);
  return route;
}

// Whether there are mailboxes and their size rule were agreed when connecting, and the rule gets the same numbers on
// all ranks.
std::optional<Route> Launcher::run_fused(Connections& connections, Communicator& communicator, const Lane& lane,
                                         const BoundEpilogue& epilogue) {
  Slot& slot = connections.slot(current_reservation(), collective_.slot);
  const PeerMemory* memory = slot.peer_memory();
  if (!memory || !memory->rule || !slot.is_window_of(communicator)) return std::nullopt;
  const size_t room = std::min(static_cast<size_t>(collective_.staging_bytes), slot.bytes());
  const std::optional<Algorithm> algorithm =
      algorithm_for(operands_[0].input_bytes(), collective_.size(), room, *memory->rule);
  if (!algorithm) return std::nullopt;

  const FusedAllReduce call{
      epilogue, memory->mailboxes_for(lane.stream), *algorithm, {collective_.serial, communicator.number(), 0, false}};
  issue(connections, communicator, lane, nullptr, [&] { fused_all_reduce(call, lane.stream); });
  return algorithm == Algorithm::OneShot ? Route::OneShot : Route::TwoShot;
}

Route Launcher::run_in_nccl(Connections& connections, Communicator& communicator, const Lane& lane) {
  const auto send = [&](const Collective& on_wire, const std::vector<Operand>& operands, Lane on, cudaEvent_t done) {
    issue(connections, communicator, on, done, [&] {
      const bool is_timed_alone = connections.timeline.begin_timing_replays(on);
      communicator.issue(on_wire, operands.data(), operands.size(), on.stream);
      if (is_timed_alone) connections.watchdog.put_mark(Mark::End, on.stream);
    });
  };
  const auto directly = [&] {
    send(collective_, operands_, lane, nullptr);
    return Route::Nccl;
  };
  // NCCL never gives its low-latency kernels to the calls of a group, so a bucket would be copied for nothing.
  const bool is_symmetric_bucket = collective_.strategy == Strategy::Symmetric && operands_.size() > 1;
  if (collective_.slot < 0 || collective_.strategy == Strategy::Fused || is_symmetric_bucket) return directly();

  Slot& slot = connections.slot(current_reservation(), collective_.slot);
  if (slot.peer_memory()) fail("staging buffer ", collective_.slot, " was reserved for the strategy 'fused'");
  // Whether a slot is a window was agreed when connecting, and sizes are the same on all ranks.
  const bool windowed = collective_.strategy != Strategy::Direct && slot.is_window_of(communicator);
  const Collective& on_wire = windowed ? through_window_ : collective_;
  const size_t needed = lay_out(on_wire, slot);
  const bool fits = needed <= static_cast<size_t>(collective_.staging_bytes) && needed <= slot.bytes();
  if (collective_.phase == Phase::Whole && !(windowed && fits)) return directly();
  if (!fits) fail("the input is beyond the shapes that were compiled for: it needs ", needed, " bytes of staging");
  if ((slot.started_in == current_call()) != (collective_.phase == Phase::Wait)) {
    fail("starts and waits on staging buffer ", collective_.slot, " do not alternate");
  }

  switch (collective_.phase) {
    case Phase::Whole:
      copy_in(lane.stream);
      send(on_wire, staged_, lane, nullptr);
      copy_out(on_wire, lane.stream);
      break;
    case Phase::Start:
      copy_in(lane.stream);
      send(on_wire, staged_, connections.timeline.fork(lane), slot.done());
      slot.started_in = current_call();
      break;
    case Phase::Wait:
      slot.started_in = 0;
      connections.timeline.await(lane, slot.done());
      copy_out(on_wire, lane.stream);
      break;
  }
  return windowed ? Route::Window : Route::Nccl;
}

// Points staged_ into the slot, as far as it reaches, and returns the bytes that all of it takes.
size_t Launcher::lay_out(const Collective& on_wire, const Slot& slot) {
  size_t used = 0;
  const auto take = [&](size_t bytes) {
    char* start = used < slot.bytes() ? slot.memory() + used : nullptr;
    used += aligned(bytes);
    return start;
  };
  for (size_t i = 0; i < operands_.size(); ++i) {
    staged_[i] = operands_[i];
    staged_[i].input = collective_.has_input(i) ? take(operands_[i].input_bytes()) : nullptr;
    staged_[i].output = has_result(i) ? take(on_wire.output_bytes(operands_[i])) : nullptr;
  }
  return used;
}

void Launcher::copy_in(cudaStream_t stream) const {
  for (size_t i = 0; i < operands_.size(); ++i) {
    if (collective_.has_input(i)) copy(staged_[i].input, operands_[i].input, operands_[i].input_bytes(), stream);
  }
}

void Launcher::copy_out(const Collective& on_wire, cudaStream_t stream) const {
  const int ranks = collective_.size();
  for (size_t i = collective_.only_leaving(operands_.size()); i < operands_.size(); ++i) {
    const Operand& operand = operands_[i];
    if (on_wire.kind == collective_.kind) {
      copy(operand.output, staged_[i].output, collective_.output_bytes(operand), stream);
    } else {
      const float divisor = collective_.reduction == Reduction::Avg ? static_cast<float>(ranks) : 1.0f;
      sum_pieces({staged_[i].output, operand.output, operand.dtype, operand.elements() / ranks, ranks, divisor},
                 stream);
    }
  }
}

}  // namespace trtc
