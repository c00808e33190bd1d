#include "core/sum_pieces.h"

namespace trtc {
namespace {

template <typename Vec>
__global__ void __launch_bounds__(kSumBlockThreads) sum_pieces_kernel(PieceSum sum) {
  sum_pieces_on_thread<Vec>(sum, size_t{blockIdx.x} * blockDim.x + threadIdx.x, size_t{gridDim.x} * blockDim.x);
}

}  // namespace

void sum_pieces(const PieceSum& sum, cudaStream_t stream) {
  plan_sum(sum, [&](auto vector, unsigned blocks) {
    void* arguments[] = {const_cast<PieceSum*>(&sum)};
    TRTC_CHECK(cudaLaunchKernel, sum_pieces_kernel<decltype(vector)>, blocks, kSumBlockThreads, arguments, 0, stream);
  });
}

}  // namespace trtc
