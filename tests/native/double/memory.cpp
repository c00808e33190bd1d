#include <cstring>
#include <map>
#include <mutex>

#include "core/sum_pieces.h"
#include "double/device.h"

namespace gpu_double {
namespace {

struct Allocation {
  size_t bytes = 0;
  Live live;
};
constexpr std::align_val_t kAlignment{4096};
std::mutex mutex;
auto& allocations = *new std::map<const char*, Allocation>;
thread_local int current_device = 0;

cudaError_t run_on(cudaStream_t stream, Task task) {
  return submit(stream, [task] { return task; });
}

}  // namespace

void* allocate(size_t bytes) {
  char* memory = static_cast<char*>(::operator new(bytes, kAlignment));
  std::memset(memory, 0xEE, bytes);
  std::lock_guard lock(mutex);
  allocations[memory].bytes = bytes;
  return memory;
}

void release(void* memory) {
  std::lock_guard lock(mutex);
  if (!allocations.erase(static_cast<char*>(memory))) violation("freed memory that was not allocated");
  ::operator delete(memory, kAlignment);
}

void check_range(const void* start, size_t bytes) {
  if (bytes > 0 && !start) violation("a null buffer");
  const auto address = reinterpret_cast<uintptr_t>(start);
  std::lock_guard lock(mutex);
  auto next = allocations.upper_bound(static_cast<const char*>(start));
  if (next == allocations.begin()) return;
  --next;
  const uintptr_t end = reinterpret_cast<uintptr_t>(next->first) + next->second.bytes;
  if (address < end && address + bytes > end) violation("a count reaches past the end of its buffer");
}

}  // namespace gpu_double

using namespace gpu_double;

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorUnknown ? "injected error" : "an error of the double";
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  CUDA_ENTER();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) {
  CUDA_ENTER();
  if (!allowed_during_capture()) return cudaErrorStreamCaptureUnsupported;
  *memory = allocate(bytes);
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  const cudaError_t status = cudaDeviceSynchronize();
  release(memory);
  return status;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t stream) {
  CUDA_ENTER();
  check_range(to, bytes);
  check_range(from, bytes);
  return run_on(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  CUDA_ENTER();
  check_range(to, bytes);
  return run_on(stream, [=] { std::memset(to, value, bytes); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  return run_on(stream, [=] { function(data); });
}

namespace {

// Runs the kernel's own per-thread code, for each thread of a grid that is capped to keep its stride in use.
cudaError_t cudaLaunchKernel(void (*on_thread)(const trtc::PieceSum&, size_t, size_t), const trtc::PieceSum& sum,
                             unsigned blocks, cudaStream_t stream) {
  CUDA_ENTER();
  check_range(sum.pieces, sum.elements * sum.piece_count * trtc::size_of(sum.dtype));
  const size_t threads = size_t{std::min(blocks, 3u)} * trtc::kSumBlockThreads;
  return run_on(stream, [=] {
    for (size_t thread = 0; thread < threads; ++thread) on_thread(sum, thread, threads);
  });
}

}  // namespace

void trtc::sum_pieces(const PieceSum& sum, cudaStream_t stream) {
  plan_sum(sum, [&](auto vector, unsigned blocks) {
    TRTC_CHECK(cudaLaunchKernel, sum_pieces_on_thread<decltype(vector)>, sum, blocks, stream);
  });
}
