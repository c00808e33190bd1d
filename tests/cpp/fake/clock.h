// The device's time. It is a model for tests to steer, and says nothing about any GPU.
//
// Each kernel and NCCL call moves its stream's clock on by what the settings say, and events read that clock. From the
// record of an event with timing until its stream is synchronized, they do nothing else: megabytes would take the
// fibers seconds.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace fake_gpu {

// Both move the clock on, and say whether the work is to be run.
bool clock_kernel(cudaStream_t stream, const void* argument, size_t argument_bytes);
bool clock_nccl_call(cudaStream_t stream, size_t bytes, int ranks);

// The same for a given time.
bool pass_time(cudaStream_t stream, double nanoseconds);

}  // namespace fake_gpu
