// Stands in front of csrc/kernels/platform.cuh, so that a C++ compiler builds the product's kernels for CPU threads.
// fake/kernels.cpp runs them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <chrono>
#include <cstring>
#include <type_traits>

#include "core/error.h"
#include "kernels/packet.h"

#undef __shared__
#undef __launch_bounds__
#undef __grid_constant__
// A block has a thread of the operating system to itself.
#define __shared__ static thread_local
#define __launch_bounds__(...)
#define __grid_constant__
#define TRTC_DEVICE inline
#define TRTC_UNROLL
#define TRTC_NO_UNROLL

extern thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();

namespace fake_gpu {

// With the setting kernel_jitter, sometimes lets the other threads, blocks and ranks get ahead.
void maybe_fall_behind();
// With that setting, either word of a packet may be accessed first.
int first_word();
// See the setting late_reader_us.
void wait_until_reading_begins();
// See the setting of this name.
long timer_slowdown();

// mma.m16n8k16 with sums in fp32.
void multiply_add(bool is_bfloat16, const uint32_t* a, const uint32_t* b, float* c);

// Calls call(kernel, a copy of the argument) on each thread of the grid.
cudaError_t cudaLaunchKernel(void (*call)(void (*)(), const void*), void (*kernel)(), dim3 blocks, unsigned threads,
                             const void* argument, size_t argument_bytes, cudaStream_t stream);

}  // namespace fake_gpu

namespace trtc {

inline void store_whole(Packet* to, Packet packet) { *to = packet; }
inline Packet load_whole(const Packet* from) { return *from; }

inline uint64_t load_relaxed(const uint64_t* from) { return __atomic_load_n(from, __ATOMIC_RELAXED); }
inline void store_relaxed(uint64_t* to, uint64_t word) { __atomic_store_n(to, word, __ATOMIC_RELAXED); }

inline void exchange_relaxed(uint64_t* at, uint64_t word) {
  fake_gpu::maybe_fall_behind();
  __atomic_exchange_n(at, word, __ATOMIC_RELAXED);
}

// PTX makes a vector access two accesses, in no particular order.
inline Packet load_relaxed(const Packet* from) {
  fake_gpu::wait_until_reading_begins();
  Packet packet;
  const int first = fake_gpu::first_word();
  packet.words[first] = load_relaxed(&from->words[first]);
  packet.words[1 - first] = load_relaxed(&from->words[1 - first]);
  return packet;
}

inline void store_relaxed(Packet* to, Packet packet) {
  const int first = fake_gpu::first_word();
  store_relaxed(&to->words[first], packet.words[first]);
  fake_gpu::maybe_fall_behind();
  store_relaxed(&to->words[1 - first], packet.words[1 - first]);
}

inline uint32_t fetch_add(uint32_t* at, uint32_t amount) {
  fake_gpu::maybe_fall_behind();
  return __atomic_fetch_add(at, amount, __ATOMIC_RELAXED);
}

inline bool arrive(uint32_t* counter, uint32_t count) {
  fake_gpu::maybe_fall_behind();
  // As PTX's atom.inc.
  uint32_t before = __atomic_load_n(counter, __ATOMIC_RELAXED);
  while (!__atomic_compare_exchange_n(counter, &before, before >= count - 1 ? 0 : before + 1, false, __ATOMIC_ACQ_REL,
                                      __ATOMIC_RELAXED)) {
  }
  return before == count - 1;
}

// The sanitizers check its alignment.
inline void load_once_if(bool condition, const void* from, Registers& to) {
  if (condition) to = *static_cast<const Registers*>(from);
}

inline Registers load_shared_again(const void* from) { return *static_cast<const Registers*>(from); }

// It reads, so that the sanitizers check the address.
inline void prefetch(const void* address) { static_cast<void>(*static_cast<const volatile char*>(address)); }

float warp_sum(float value);
float shuffle(float value, int lane);

inline uint32_t low_halves(uint32_t a, uint32_t b) { return (a & 0xFFFF) | b << 16; }
inline uint32_t high_halves(uint32_t a, uint32_t b) { return a >> 16 | (b & 0xFFFF0000); }

template <typename T>
void multiply_add(const uint32_t (&a)[4], const uint32_t (&b)[2], float (&c)[4]) {
  fake_gpu::multiply_add(std::is_same_v<T, __nv_bfloat16>, a, b, c);
}

inline int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count() /
         fake_gpu::timer_slowdown();
}

void yield_to_others();
[[noreturn]] void trap();

template <typename Argument>
void launch(void (*kernel)(Argument), dim3 blocks, unsigned threads, cudaStream_t stream, const Argument& argument) {
  const auto call = [](void (*erased)(), const void* copy) {
    reinterpret_cast<void (*)(Argument)>(erased)(*static_cast<const Argument*>(copy));
  };
  check(fake_gpu::cudaLaunchKernel(call, reinterpret_cast<void (*)()>(kernel), blocks, threads, &argument,
                                   sizeof argument, stream),
        "cudaLaunchKernel");
}

template <typename Argument>
void preload(void (*)(Argument)) {}

}  // namespace trtc
