// What the parts of the double share.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>

namespace gpu_double {

struct Counter {
  std::atomic<long> value{0};
  std::atomic<long> fails_in{-1};
};
Counter& counter(const std::string& name);
inline long setting(const char* name) { return counter(name).value; }

[[noreturn]] void violation(const std::string& what);

// Counts an object that the caller must free.
struct Live {
  Live() { ++counter("live_objects").value; }
  Live(const Live&) = delete;
  ~Live() { --counter("live_objects").value; }
};

using Task = std::function<void()>;
// `prepare` runs in host order, now or on each replay of a graph, and gives what the stream runs.
// A graph that captures it holds on to `resource`.
cudaError_t submit(cudaStream_t stream, std::function<Task()> prepare, std::shared_ptr<void> resource = nullptr);

// False, and every capture is invalidated, if one is under way and this thread has not opted out.
bool allowed_during_capture();

void* allocate(size_t bytes);
void release(void* memory);
// A range that starts in one of the double's allocations must end there too.
void check_range(const void* start, size_t bytes);

enum class Entry { Proceed, Skip, Fail };
Entry enter(Counter& function);

}  // namespace gpu_double

#define DOUBLE_ENTER(success, failure)                                                 \
  static gpu_double::Counter& self = gpu_double::counter(__func__);                    \
  if (const auto entry = gpu_double::enter(self); entry != gpu_double::Entry::Proceed) \
  return entry == gpu_double::Entry::Skip ? success : failure
#define CUDA_ENTER() DOUBLE_ENTER(cudaSuccess, cudaErrorUnknown)
#define NCCL_ENTER() DOUBLE_ENTER(ncclSuccess, ncclInternalError)
