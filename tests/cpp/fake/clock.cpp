#include "fake/clock.h"

#include <cstring>

#include "fake/device.h"
#include "kernels/all_reduce.h"
#include "kernels/platform.cuh"

namespace fake_gpu {
namespace {

double setting_or(const char* name, double fallback) {
  return setting(name) ? static_cast<double>(setting(name)) : fallback;
}

// What a rank sends in a reduce-scatter and an all-gather.
double sent_in_shares(size_t bytes, int ranks) { return 2.0 * bytes * (ranks - 1) / ranks; }

}  // namespace

bool clock_kernel(cudaStream_t stream, const void* argument, size_t argument_bytes) {
  double time = setting_or("kernel_ns", 4'000);
  if (argument_bytes == sizeof(trtc::FusedAllReduce)) {
    trtc::FusedAllReduce call;
    std::memcpy(&call, argument, sizeof call);
    const size_t bytes = call.epilogue.elements * trtc::size_of(call.epilogue.dtype);
    const bool is_one_shot = call.algorithm == trtc::Algorithm::OneShot;
    const double sent = is_one_shot ? bytes * (call.mailboxes.ranks - 1) : sent_in_shares(bytes, call.mailboxes.ranks);
    time += (is_one_shot ? 1 : 2) * setting_or("trip_ns", 2'000) + sent / setting_or("kernel_bytes_per_ns", 200);
  }
  return pass_time(stream, time);
}

bool clock_nccl_call(cudaStream_t stream, size_t bytes, int ranks) {
  const double connecting = static_cast<double>(counter("nccl_connect_ns").value.exchange(0));
  const double transfer = sent_in_shares(bytes, ranks) / setting_or("nccl_bytes_per_ns", 300);
  return pass_time(stream, connecting + setting_or("nccl_ns", 20'000) + transfer);
}

long timer_slowdown() {
  static Counter &timing_events = counter("timing_events"), &slowdown = counter("timer_slowdown");
  return timing_events.value == 0 ? 1 : slowdown.value ? slowdown.value.load() : 100;
}

}  // namespace fake_gpu
