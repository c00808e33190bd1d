#include "kernels/all_reduce.cuh"

namespace trtc {
namespace {

template <typename T, Form kForm>
__global__ void __launch_bounds__(kMaxBlockThreads, 1) all_reduce_kernel(const __grid_constant__ FusedAllReduce call) {
  run_all_reduce<T, kForm>(call);
}

}  // namespace

void fused_all_reduce(const FusedAllReduce& call, cudaStream_t stream) {
  const Geometry geometry = geometry_of(call);
  const auto blocks = static_cast<unsigned>(geometry.blocks);
  with_element_type_and_form(call.epilogue.dtype, geometry.form, [&](auto element, auto form) {
    launch(all_reduce_kernel<decltype(element), decltype(form)::value>, blocks, geometry.threads, stream, call);
  });
}

void preload_fused_all_reduce() {
  for (DType dtype : {DType::Float32, DType::Float16, DType::BFloat16}) {
    for (Form each : {Form::Flat, Form::HeldRows, Form::StoredRows}) {
      with_element_type_and_form(dtype, each, [](auto element, auto form) {
        preload(all_reduce_kernel<decltype(element), decltype(form)::value>);
      });
    }
  }
}

}  // namespace trtc
