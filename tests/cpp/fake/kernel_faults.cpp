// Makes a launch of one of the product's kernels go wrong, as fake_fail asks. It knows them by their arguments.
#include "fake/clock.h"
#include "fake/device.h"
#include "kernels/all_reduce.h"
#include "kernels/sum_pieces.h"

namespace fake_gpu {
namespace {

template <typename Argument>
Argument* if_due(const char* fault, void* argument, size_t argument_bytes) {
  if (argument_bytes != sizeof(Argument)) return nullptr;
  Counter& launches = counter(fault);
  ++launches.value;
  return launches.fails_in >= 0 && launches.fails_in-- == 0 ? static_cast<Argument*>(argument) : nullptr;
}

}  // namespace

bool admit_kernel(cudaStream_t stream, void* argument, size_t bytes) {
  if (auto* call = if_due<trtc::FusedAllReduce>("wrong_all_reduce", argument, bytes)) --call->epilogue.step_count;
  if (auto* epilogue = if_due<trtc::BoundEpilogue>("wrong_epilogue", argument, bytes)) --epilogue->step_count;
  if (auto* sum = if_due<trtc::PieceSum>("wrong_sum", argument, bytes)) --sum->piece_count;
  if (auto* call = if_due<trtc::FusedAllReduce>("mute_all_reduce", argument, bytes)) {
    // What it sends to its peers lands where nobody reads it.
    static std::vector<trtc::Packet> nowhere;
    nowhere.resize(2 * call->mailboxes.buffer_packets);
    for (int peer = 0; peer < call->mailboxes.ranks; ++peer) {
      if (peer != call->mailboxes.rank) call->mailboxes.of_rank[peer] = nowhere.data();
    }
  }
  return clock_kernel(stream, argument, bytes);
}

}  // namespace fake_gpu
