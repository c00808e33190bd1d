// The bandwidth of the reduce-scatter kernel beside that of a device copy, counting bytes read and written.
#include <chrono>
#include <cstdio>

#include "core/error.h"
#include "kernels/sum_pieces.h"

using namespace trtc;

#ifdef ON_FAKE
constexpr bool kIsGpu = false;
#else
constexpr bool kIsGpu = true;
#endif

template <typename Launch>
double bytes_per_second(size_t bytes, Launch launch) {
  const int calls = kIsGpu ? 200 : 1;
  launch();
  TRTC_CHECK(cudaStreamSynchronize, nullptr);
  const auto began = std::chrono::steady_clock::now();
  for (int call = 0; call < calls; ++call) launch();
  TRTC_CHECK(cudaStreamSynchronize, nullptr);
  return bytes * calls / std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
}

int main() {
  // Larger than a GPU's L2 cache.
  const size_t total = kIsGpu ? 512 << 20 : 1 << 16;
  void *input = nullptr, *output = nullptr;
  TRTC_CHECK(cudaMalloc, &input, total);
  TRTC_CHECK(cudaMalloc, &output, total);
  TRTC_CHECK(cudaMemsetAsync, input, 0, total, nullptr);
  const double copy = bytes_per_second(
      2 * total, [&] { TRTC_CHECK(cudaMemcpyAsync, output, input, total, cudaMemcpyDeviceToDevice, nullptr); });

  for (DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
    for (int pieces : {2, 4, 8}) {
      const PieceSum sum{input, output, dtype, total / pieces / size_of(dtype), pieces, 1.0f};
      const double kernel = bytes_per_second(total + total / pieces, [&] { sum_pieces(sum, nullptr); });
      std::printf("%-9s %d pieces: ", name_of(dtype).data(), pieces);
      if (kIsGpu) {
        std::printf("%.0f GB/s, %.0f%% of a copy's %.0f GB/s\n", kernel / 1e9, 100 * kernel / copy, copy / 1e9);
      } else {
        std::puts("ran on the fake, where a figure would mean nothing");
      }
    }
  }
}
