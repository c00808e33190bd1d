#include "core/windows.h"

#include "core/launcher.h"

namespace trtc {
namespace {

// Lets the ranks of a group vote. No rank's vote ends before every rank has cast its own.
class Ballot {
 public:
  explicit Ballot(const Communicator& group)
      : gather_({Kind::AllGather, group.ranks(), group.position(), Reduction::None, 0, {}, {}}, 1),
        votes_(group.ranks().size()),
        on_device_(make_device_memory<int64_t>(votes_.size() + 1)) {
    gather_.operands()[0] = {&on_device_[votes_.size()], on_device_.get(), DType::Int64, 1, 1};
  }

  // Whether every rank has voted the same, and not 0.
  bool is_unanimous(int64_t vote) {
    TRTC_CHECK(cudaMemcpyAsync, &on_device_[votes_.size()], &vote, sizeof vote, cudaMemcpyDefault, stream_.get());
    gather_.launch(stream_.get());
    // The stream does not outlive this object, so an open call must not be left to watch it.
    Connections::current()->timeline.close_batch();
    TRTC_CHECK(cudaMemcpyAsync, votes_.data(), on_device_.get(), votes_.size() * sizeof vote, cudaMemcpyDefault,
               stream_.get());
    TRTC_CHECK(cudaStreamSynchronize, stream_.get());
    return vote != 0 && votes_ == std::vector<int64_t>(votes_.size(), vote);
  }

 private:
  Launcher gather_;
  std::vector<int64_t> votes_;
  DeviceMemory<int64_t> on_device_;
  Stream stream_ = make_urgent_stream();
};

// A rank that fails alone must still vote, or its peers would wait for it.
template <typename Step>
bool succeeds(Step step) {
  try {
    return step();
  } catch (const Error& error) {
    log_error(concat("this rank's group falls back to plain NCCL: ", error.what()).c_str());
    cudaGetLastError();
    return false;
  }
}

// Before 2.31.2, NCCL can hang in a copy-engine collective of two ranks (NVIDIA/nccl#2290).
bool can_hang(Strategy strategy, const Ranks& ranks) {
  return strategy == Strategy::CopyEngine && ranks.size() == 2 && nccl_version() < 23102;
}

}  // namespace

bool reserve_window(ReservationId reservation, int32_t slot, size_t bytes, const Ranks& ranks, Strategy strategy) {
  const Claim claim;
  const Connections* all = Connections::current();
  const Communicator* group = all ? all->find(ranks) : nullptr;
  if (!group) fail(describe(ranks), " is not connected");
  if (!all->reservations.count(reservation)) fail("reservation ", reservation, " does not exist");
  if (slot < 0) fail("slot ", slot, " is out of range");
  if (strategy == Strategy::Direct) fail("strategy 'direct' needs no window");

  Ballot ballot(*group);
  const bool is_allocated = !can_hang(strategy, ranks) && succeeds([&] {
    allocate_slot(reservation, slot, bytes, &group->ranks());
    return true;
  });
  // Registration is collective, so it starts only if every rank has memory of one size for one purpose.
  const auto purpose = static_cast<int64_t>(bytes << 8 | static_cast<size_t>(strategy));
  if (ballot.is_unanimous(is_allocated ? purpose : 0)) {
    const bool is_ready = register_window(reservation, slot) &&
                          (strategy != Strategy::Fused || succeeds([&] { return open_mailboxes(reservation, slot); }));
    if (ballot.is_unanimous(is_ready)) return true;
  }
  // Only an overlapped collective needs memory without a window, and only the copy engines can be overlapped.
  allocate_slot(reservation, slot, strategy == Strategy::CopyEngine ? bytes : 0, nullptr);
  return false;
}

}  // namespace trtc
