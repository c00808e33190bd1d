// One-shot and two-shot, over the mailboxes and into the epilogue.
//
// On the wire a tensor is a flat run of packets, the last one padded. So ranks need not agree on shape, alignment,
// epilogue or grid. A rank sums a share of the packets: all of them in one shot, and its own n-th in two. A buffer is
//
//   [ rank 0's terms for this rank's share | rank 1's | ... ] [ in two shots, the sums of all shares ]
#pragma once

#include "kernels/epilogue.cuh"
#include "kernels/mailbox.cuh"

namespace trtc {

template <typename T, bool kAligned>
class AllReduceOnThread {
 public:
  TRTC_DEVICE explicit AllReduceOnThread(const FusedAllReduce& call)
      : mailbox_(call),
        epilogue_(call.epilogue),
        rank_(call.mailboxes.rank),
        ranks_(call.mailboxes.ranks),
        is_two_shot_(call.algorithm == Algorithm::TwoShot),
        packets_(static_cast<uint32_t>(divide_up(epilogue_.elements, kLanes<T>))),
        share_(is_two_shot_ ? (packets_ + ranks_ - 1) / ranks_ : packets_) {}

  // It never waits. Each rank begins with the next one, so that they do not all write to the same peer first.
  TRTC_DEVICE void send_terms() const {
    for (auto item = static_cast<uint32_t>(thread_in_grid()); item < share_ * (ranks_ - 1); item += threads_in_grid()) {
      const int peer = (rank_ + 1 + item / share_) % ranks_;
      const uint32_t offset = item % share_, packet = share_start(peer) + offset;
      if (packet < packets_) mailbox_.send(peer, rank_ * share_ + offset, own_term(packet));
    }
  }

  // This rank gets its own sums by mail too, since another block may have their row.
  TRTC_DEVICE void send_sums_if_two_shot() const {
    if (!is_two_shot_) return;
    for (auto offset = static_cast<uint32_t>(thread_in_grid()); offset < share_; offset += threads_in_grid()) {
      const uint32_t packet = share_start(rank_) + offset;
      if (packet >= packets_) break;
      const Packet sum = sum_terms(offset);
      for (int turn = 1; turn <= ranks_; ++turn) mailbox_.send((rank_ + turn) % ranks_, sums_start() + packet, sum);
    }
  }

  TRTC_DEVICE Packet sum_at(uint32_t packet) const {
    if (!is_two_shot_) return sum_terms(packet);
    Packet sum[1] = {};
    const int owner = static_cast<int>(packet / share_);
    mailbox_.receive</*kIsRelayed=*/true>(sum, sums_start() + packet, 0, [&](int) { return owner; });
    return sum[0];
  }

 private:
  TRTC_DEVICE uint32_t share_start(int rank) const { return is_two_shot_ ? rank * share_ : 0; }
  TRTC_DEVICE uint32_t sums_start() const { return ranks_ * share_; }

  TRTC_DEVICE Packet own_term(uint32_t packet) const {
    const size_t first = size_t{packet} * kLanes<T>;
    return load<T, kAligned>(epilogue_.input, first, lanes_before<T>(epilogue_.elements, first));
  }

  // In fp32 and in rank order, with this rank's term as its peers see it, so that all ranks get the same bits.
  TRTC_DEVICE Packet sum_terms(uint32_t offset) const {
    const Packet own = own_term(share_start(rank_) + offset);
    Packet terms[kMaxFusedRanks] = {};
    mailbox_.receive</*kIsRelayed=*/false>(terms, offset, share_,
                                           [&](int rank) { return rank < ranks_ && rank != rank_ ? rank : -1; });
    // Starting from 0 would turn a sum of -0 into +0.
    Values<T> totals = unpack<T>(rank_ == 0 ? sendable(own) : terms[0]);
    TRTC_UNROLL
    for (int rank = 1; rank < kMaxFusedRanks; ++rank) {
      if (rank < ranks_) add_to(totals, unpack<T>(rank == rank_ ? sendable(own) : terms[rank]));
    }
    return pack(totals);
  }

  const Mailbox mailbox_;
  const BoundEpilogue& epilogue_;
  const int rank_, ranks_;
  const bool is_two_shot_;
  const uint32_t packets_, share_;
};

// The extras of the block's first row come from DRAM, which can happen while the peers' packets are on their way.
template <typename T>
TRTC_DEVICE void prefetch_extras(const BoundEpilogue& epilogue) {
  const size_t start = blockIdx.x * epilogue.width;
  if (start >= epilogue.elements) return;
  for (int index = 0; index < epilogue.step_count; ++index) {
    const BoundStep& step = epilogue.steps[index];
    const auto fetch = [&](const void* row, size_t element_bytes) {
      constexpr unsigned kSectorBytes = 32;
      const size_t bytes = row ? epilogue.width * element_bytes : 0;
      for (size_t offset = threadIdx.x * kSectorBytes; offset < bytes; offset += blockDim.x * kSectorBytes) {
        prefetch(static_cast<const char*>(row) + offset);
      }
    };
    fetch(step.kind == StepKind::Residual ? static_cast<const T*>(step.addend) + start : step.addend, sizeof(T));
    fetch(step.weights.data, step.weights.is_fp32 ? sizeof(float) : sizeof(T));
    fetch(step.shift.data, step.shift.is_fp32 ? sizeof(float) : sizeof(T));
  }
}

template <typename T, Form kForm>
TRTC_DEVICE void run_all_reduce(const FusedAllReduce& call) {
  const AllReduceOnThread<T, kForm == Form::HeldRows> all_reduce(call);
  all_reduce.send_terms();
  if constexpr (kForm == Form::HeldRows) prefetch_extras<T>(call.epilogue);
  all_reduce.send_sums_if_two_shot();
  run_epilogue<T, kForm, /*kSumPolls=*/true>(
      call.epilogue, [&](size_t first, int) { return all_reduce.sum_at(static_cast<uint32_t>(first / kLanes<T>)); });
}

}  // namespace trtc
