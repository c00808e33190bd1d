#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>
#include <mutex>

#include "fake/device.h"

namespace fake_gpu {
namespace {

struct Allocation {
  size_t bytes = 0;
  // Of memory that is mapped and not on the heap.
  int file = -1;
  Live live;
};
constexpr std::align_val_t kAlignment{4096};
constexpr int kGarbage = 0xEE;
std::mutex mutex;
auto& allocations = *new std::map<const char*, Allocation>;
thread_local int current_device = 0;

cudaError_t run_on(cudaStream_t stream, Task task) {
  return submit(stream, [task] { return task; });
}

void* note(void* memory, size_t bytes, int file) {
  std::lock_guard lock(mutex);
  Allocation& allocation = allocations[static_cast<char*>(memory)];
  allocation.bytes = bytes;
  allocation.file = file;
  return memory;
}

void* map_file(int file, size_t bytes) {
  void* memory = file < 0 ? MAP_FAILED : mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (memory == MAP_FAILED) violation("cannot map shared memory");
  return note(memory, bytes, file);
}

// The end of the allocation that holds the address; 0 if there is none.
uintptr_t end_of_allocation(const void* address) {
  std::lock_guard lock(mutex);
  auto next = allocations.upper_bound(static_cast<const char*>(address));
  if (next == allocations.begin()) return 0;
  --next;
  const uintptr_t end = reinterpret_cast<uintptr_t>(next->first) + next->second.bytes;
  return reinterpret_cast<uintptr_t>(address) < end ? end : 0;
}

}  // namespace

void* allocate(size_t bytes) {
  return note(std::memset(::operator new(bytes, kAlignment), kGarbage, bytes), bytes, -1);
}

void* allocate_shareable(size_t bytes) {
  const int file = memfd_create("gpu-double", MFD_CLOEXEC);
  if (ftruncate(file, static_cast<off_t>(bytes))) violation("no shared memory");
  return std::memset(map_file(file, bytes), kGarbage, bytes);
}

std::string export_memory(const void* memory) {
  std::lock_guard lock(mutex);
  const auto found = allocations.find(static_cast<const char*>(memory));
  if (found == allocations.end() || found->second.file < 0) violation("this memory is not from ncclMemAlloc");
  return "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(found->second.file);
}

void* import_memory(const std::string& handle, size_t bytes) {
  return map_file(open(handle.c_str(), O_RDWR | O_CLOEXEC), bytes);
}

void release(void* memory) {
  std::lock_guard lock(mutex);
  const auto entry = allocations.extract(static_cast<char*>(memory));
  if (entry.empty()) violation("freed memory that was not allocated");
  if (entry.mapped().file < 0) return ::operator delete(memory, kAlignment);
  munmap(memory, entry.mapped().bytes);
  close(entry.mapped().file);
}

bool is_on_device(const void* address) { return end_of_allocation(address) != 0; }

void check_range(const void* start, size_t bytes) {
  if (bytes > 0 && !start) violation("a null buffer");
  const uintptr_t end = end_of_allocation(start);
  if (end && reinterpret_cast<uintptr_t>(start) + bytes > end) violation("a count reaches past the end of its buffer");
}

}  // namespace fake_gpu

using namespace fake_gpu;

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorUnknown ? "injected error" : "an error of the fake";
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

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  CUDA_ENTER();
  if (attribute != cudaDevAttrMultiProcessorCount) violation("an attribute that the fake does not have");
  *value = multiprocessor_count() + static_cast<int>(setting("absent_multiprocessors"));
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  CUDA_ENTER();
  const long gpu = setting("gpu") ? -setting("gpu") : getpid();
  *properties = {};
  std::memcpy(properties->uuid.bytes, &gpu, sizeof gpu);
  return cudaSuccess;
}

namespace {

CUresult cuStreamGetCtx_12050(CUstream, CUcontext* context, CUgreenCtx* green) {
  static Counter& multiprocessors = counter("green_multiprocessors");
  *context = nullptr;
  *green = multiprocessors.value ? reinterpret_cast<CUgreenCtx>(&multiprocessors) : nullptr;
  FAKE_ENTER(CUDA_SUCCESS, CUDA_ERROR_UNKNOWN);
  return CUDA_SUCCESS;
}

CUresult cuGreenCtxGetDevResource_12040(CUgreenCtx green, CUdevResource* resource, CUdevResourceType type) {
  if (!green || type != CU_DEV_RESOURCE_TYPE_SM) return CUDA_ERROR_INVALID_VALUE;
  resource->sm.smCount = static_cast<unsigned>(reinterpret_cast<Counter*>(green)->value);
  return CUDA_SUCCESS;
}

}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned version, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  if (symbol == std::string("cuStreamGetCtx") && version >= 12050) {
    *function = reinterpret_cast<void*>(cuStreamGetCtx_12050);
  } else if (symbol == std::string("cuGreenCtxGetDevResource") && version >= 12040) {
    *function = reinterpret_cast<void*>(cuGreenCtxGetDevResource_12040);
  } else {
    violation("a function of the driver that the fake does not have");
  }
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  CUDA_ENTER();
  attributes->type = is_on_device(pointer) ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned) {
  CUDA_ENTER();
  if (!allowed_during_capture()) return cudaErrorStreamCaptureUnsupported;
  *memory = allocate(bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  release(memory);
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
