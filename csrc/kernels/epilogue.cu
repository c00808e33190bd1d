#include <algorithm>

#include "kernels/epilogue.cuh"

namespace trtc {
namespace {

// This kernel is bound by bandwidth, so several rows should fit on a multiprocessor at once.
constexpr unsigned kPacketsPerThread = 2;
constexpr int kBlocksPerMultiprocessor = 2;
constexpr size_t kMaxBlocks = 1 << 20;

template <typename T, Form kForm>
__global__ void __launch_bounds__(kMaxBlockThreads, kBlocksPerMultiprocessor)
    epilogue_kernel(const __grid_constant__ BoundEpilogue epilogue) {
  run_epilogue<T, kForm, /*kSumPolls=*/false>(epilogue, [&](size_t first, int count) {
    return load<T, kForm == Form::HeldRows>(epilogue.input, first, count);
  });
}

}  // namespace

void apply_epilogue(const BoundEpilogue& epilogue, cudaStream_t stream) {
  if (epilogue.elements == 0) return;
  const Geometry geometry = geometry_of(epilogue, kPacketsPerThread);
  const auto blocks = static_cast<unsigned>(std::min(geometry.blocks, kMaxBlocks));
  with_element_type_and_form(epilogue.dtype, geometry.form, [&](auto element, auto form) {
    launch(epilogue_kernel<decltype(element), decltype(form)::value>, blocks, geometry.threads, stream, epilogue);
  });
}

}  // namespace trtc
