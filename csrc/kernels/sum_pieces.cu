#include <algorithm>

#include "kernels/sum_pieces.h"
#include "kernels/values.cuh"

namespace trtc {
namespace {

constexpr unsigned kThreads = 256;
constexpr size_t kMaxBlocks = 1 << 16;

// Pieces are added in rank order and in fp32, so a result never depends on timing.
template <typename T, bool kAligned>
__global__ void __launch_bounds__(kThreads) sum_pieces_kernel(const PieceSum sum) {
  for (size_t first = thread_in_grid() * kLanes<T>; first < sum.elements; first += threads_in_grid() * kLanes<T>) {
    const int count = lanes_before<T>(sum.elements, first);
    Values<T> totals = unpack<T>(load<T, kAligned>(sum.pieces, first, count));
    for (int piece = 1; piece < sum.piece_count; ++piece) {
      add_to(totals, unpack<T>(load<T, kAligned>(sum.pieces, piece * sum.elements + first, count)));
    }
    if (sum.divisor != 1.0f) {
      TRTC_UNROLL
      for (float& total : totals.lanes) total /= sum.divisor;
    }
    store<T, kAligned>(sum.output, first, count, pack(totals));
  }
}

}  // namespace

void sum_pieces(const PieceSum& sum, cudaStream_t stream) {
  if (sum.elements == 0) return;
  with_element_type(sum.dtype, "a copy-engine reduce-scatter", [&](auto element) {
    using T = decltype(element);
    const bool aligned =
        is_packet_aligned(sum.pieces) && is_packet_aligned(sum.output) && sum.elements % kLanes<T> == 0;
    const auto blocks = static_cast<unsigned>(std::min(divide_up(sum.elements, kThreads * kLanes<T>), kMaxBlocks));
    launch(aligned ? sum_pieces_kernel<T, true> : sum_pieces_kernel<T, false>, blocks, kThreads, stream, sum);
  });
}

}  // namespace trtc
