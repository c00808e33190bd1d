// All ranks in one launch, with the rank as blockIdx.y. Sanitizers and profilers run one kernel at a time, so under
// them ranks on separate streams would wait for each other forever.
#include "fused_case.h"
#include "kernels/all_reduce.cuh"
#include "shared_device.h"

using namespace harness;

namespace {

template <typename T, Form kForm>
__global__ void __launch_bounds__(kMaxBlockThreads, 1) all_ranks_kernel(const FusedAllReduce* calls) {
  run_all_reduce<T, kForm>(calls[blockIdx.y]);
}

void check(SharedDevice& device, const FusedCase& shape, Algorithm algorithm) {
  std::deque<FusedTensors> tensors;
  std::vector<FusedAllReduce> calls;
  for (int rank = 0; rank < device.ranks(); ++rank) {
    calls.push_back({tensors.emplace_back(shape, rank, device.ranks()).bound(), device.mailboxes(rank), algorithm});
  }
  const auto on_device = make_device_memory<FusedAllReduce>(calls.size());
  TRTC_CHECK(cudaMemcpyAsync, on_device.get(), calls.data(), calls.size() * sizeof calls[0], cudaMemcpyDefault,
             nullptr);
  synchronize();

  const Geometry geometry = geometry_of(calls[0]);
  const dim3 blocks(static_cast<unsigned>(geometry.blocks), static_cast<unsigned>(calls.size()));
  with_element_type_and_form(shape.dtype, geometry.form, [&](auto element, auto form) {
    const FusedAllReduce* argument = on_device.get();
    trtc::launch(all_ranks_kernel<decltype(element), decltype(form)::value>, blocks, geometry.threads, device.stream(0),
                 argument);
  });
  device.finish();
  for (const FusedTensors& of_rank : tensors) of_rank.expect_right();
}

}  // namespace

TEST(kernel_all_reduce_in_one_launch) {
  SharedDevice device(3, 1 << 17);
  device.set_timeout(30);
  int seed = 0;
  for (DType dtype : kFloatTypes) {
    for (Algorithm algorithm : {Algorithm::OneShot, Algorithm::TwoShot}) {
      check(device, {dtype, 3, 41, "residual", ++seed}, algorithm);
      check(device, {dtype, 5, 520, kEpilogues[2 + seed % 4], ++seed}, algorithm);
      check(device, {dtype, 9, 301, kEpilogues[5], ++seed, true}, algorithm);
    }
  }
  EXPECT(device.are_mailboxes_empty(), "");
}
