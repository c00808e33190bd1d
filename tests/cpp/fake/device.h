// What the parts of the fake share.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <memory>
#include <string>

namespace fake_gpu {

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
// Memory that other processes can map, by a handle that is good while this process keeps the memory.
void* allocate_shareable(size_t bytes);
std::string export_memory(const void* memory);
void* import_memory(const std::string& handle, size_t bytes);
// For all three kinds.
void release(void* memory);
bool is_on_device(const void* address);
// A range that starts in one of the fake's allocations must end there too.
void check_range(const void* start, size_t bytes);

int multiprocessor_count();
// Comes before each launch, and may change its argument. False if the kernel is not to be run.
bool admit_kernel(cudaStream_t stream, void* argument, size_t argument_bytes);

enum class Entry { Proceed, Skip, Fail };
Entry enter(Counter& function);

}  // namespace fake_gpu

#define FAKE_ENTER(success, failure)                                               \
  static fake_gpu::Counter& self = fake_gpu::counter(__func__);                    \
  if (const auto entry = fake_gpu::enter(self); entry != fake_gpu::Entry::Proceed) \
  return entry == fake_gpu::Entry::Skip ? success : failure
#define CUDA_ENTER() FAKE_ENTER(cudaSuccess, cudaErrorUnknown)
#define NCCL_ENTER() FAKE_ENTER(ncclSuccess, ncclInternalError)
