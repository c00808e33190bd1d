// Shuffles and tensor cores, as the PTX ISA defines them.
#include "fake/warp.h"

#include "kernels/platform.cuh"

namespace fake_gpu {
namespace {

// In the order of a butterfly of shuffles.
void sum_lanes(void* const* operands) {
  const auto of = [&](unsigned lane) -> float& { return *static_cast<float*>(operands[lane]); };
  for (unsigned distance = kWarpThreads / 2; distance > 0; distance /= 2) {
    for (unsigned lane = 0; lane < distance; ++lane) of(lane) += of(lane + distance);
  }
  for (unsigned lane = 1; lane < kWarpThreads; ++lane) of(lane) = of(0);
}

struct Shuffle {
  float given;
  unsigned source;
  float taken;
};

void shuffle_lanes(void* const* operands) {
  const auto of = [&](unsigned lane) -> Shuffle& { return *static_cast<Shuffle*>(operands[lane % kWarpThreads]); };
  for (unsigned lane = 0; lane < kWarpThreads; ++lane) of(lane).taken = of(of(lane).source).given;
}

struct Fragments {
  const uint32_t *a, *b;
  float* c;
};

template <typename T>
float element_of(const uint32_t* registers, unsigned index) {
  T element;
  std::memcpy(static_cast<void*>(&element), reinterpret_cast<const char*>(registers) + index * sizeof(T), sizeof(T));
  return static_cast<float>(element);
}

// "Matrix Fragments for mma.m16n8k16 with floating point type". CUTLASS has the same layouts in mma_traits_sm80.hpp.
template <typename T>
void multiply_fragments(void* const* operands) {
  float a[16][16], b[16][8];
  for (unsigned lane = 0; lane < kWarpThreads; ++lane) {
    const auto& own = *static_cast<Fragments*>(operands[lane]);
    const unsigned group = lane / 4, pair = lane % 4 * 2;
    for (unsigned i = 0; i < 8; ++i) a[group + i / 2 % 2 * 8][pair + i % 2 + i / 4 * 8] = element_of<T>(own.a, i);
    for (unsigned i = 0; i < 4; ++i) b[pair + i % 2 + i / 2 * 8][group] = element_of<T>(own.b, i);
  }
  float product[16][8] = {};
  for (unsigned row = 0; row < 16; ++row) {
    for (unsigned k = 0; k < 16; ++k) {
      for (unsigned column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (unsigned lane = 0; lane < kWarpThreads; ++lane) {
    float* c = static_cast<Fragments*>(operands[lane])->c;
    for (unsigned i = 0; i < 4; ++i) c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace

void multiply_add(bool is_bfloat16, const uint32_t* a, const uint32_t* b, float* c) {
  Fragments own{a, b, c};
  step_with_warp(is_bfloat16 ? multiply_fragments<__nv_bfloat16> : multiply_fragments<__half>, &own);
}

}  // namespace fake_gpu

float trtc::warp_sum(float value) {
  fake_gpu::step_with_warp(fake_gpu::sum_lanes, &value);
  return value;
}

float trtc::shuffle(float value, int lane) {
  fake_gpu::Shuffle own{value, static_cast<unsigned>(lane), 0};
  fake_gpu::step_with_warp(fake_gpu::shuffle_lanes, &own);
  return own.taken;
}
