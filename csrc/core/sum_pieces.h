// The local half of a copy-engine reduce-scatter: output[i] = (piece 0 [i] + piece 1 [i] + ...) / divisor.
// The arithmetic and indexing compile for the host too, where they are tested.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime_api.h>

#include <algorithm>

#include "core/collective.h"
#include "core/error.h"

#ifdef __CUDACC__
#define TRTC_UNROLL(times) _Pragma(#times)
#else
#define TRTC_UNROLL(times)
#endif

namespace trtc {

struct PieceSum {
  const void* pieces;
  void* output;
  DType dtype;
  size_t elements;  // In each piece.
  int piece_count;
  float divisor;
};

TRTC_EXPORT void sum_pieces(const PieceSum& sum, cudaStream_t stream);

constexpr size_t kVectorBytes = 16;
constexpr unsigned kSumBlockThreads = 256;

template <typename Element, int kWidth>
struct alignas(sizeof(Element) * kWidth) Vector {
  static constexpr int width = kWidth;
  Element lanes[kWidth];
};

// One thread's share. Pieces are added in rank order and in fp32, so a result never depends on timing.
template <typename Vec>
__host__ __device__ void sum_pieces_on_thread(const PieceSum& sum, size_t thread, size_t thread_count) {
  const Vec* __restrict__ pieces = static_cast<const Vec*>(sum.pieces);
  Vec* __restrict__ output = static_cast<Vec*>(sum.output);
  const size_t vectors = sum.elements / Vec::width;
  for (size_t i = thread; i < vectors; i += thread_count) {
    float totals[Vec::width];
    const Vec first = pieces[i];
    for (int lane = 0; lane < Vec::width; ++lane) totals[lane] = static_cast<float>(first.lanes[lane]);
    TRTC_UNROLL(unroll 4)
    for (int piece = 1; piece < sum.piece_count; ++piece) {
      const Vec next = pieces[piece * vectors + i];
      for (int lane = 0; lane < Vec::width; ++lane) totals[lane] += static_cast<float>(next.lanes[lane]);
    }
    if (sum.divisor != 1.0f) {
      for (int lane = 0; lane < Vec::width; ++lane) totals[lane] /= sum.divisor;
    }
    Vec result;
    for (int lane = 0; lane < Vec::width; ++lane) result.lanes[lane] = totals[lane];
    output[i] = result;
  }
}

// Calls launch(Vec{}, blocks) with the widest vector that the sizes and addresses allow.
template <typename Launch>
void plan_sum(const PieceSum& sum, Launch launch) {
  if (sum.elements == 0) return;
  const auto with_vector = [&](auto vector) {
    const size_t blocks = (sum.elements / vector.width + kSumBlockThreads - 1) / kSumBlockThreads;
    launch(vector, static_cast<unsigned>(std::min<size_t>(blocks, 1 << 16)));
  };
  const auto with_element = [&](auto element) {
    using Element = decltype(element);
    const uintptr_t offsets = reinterpret_cast<uintptr_t>(sum.pieces) | reinterpret_cast<uintptr_t>(sum.output) |
                              sum.elements * sizeof(Element);
    if (offsets % kVectorBytes == 0) return with_vector(Vector<Element, kVectorBytes / sizeof(Element)>{});
    with_vector(Vector<Element, 1>{});
  };
  switch (sum.dtype) {
    case DType::Float32: return with_element(float{});
    case DType::Float16: return with_element(__half{});
    case DType::BFloat16: return with_element(__nv_bfloat16{});
    default: fail("a copy-engine reduce-scatter cannot sum ", name_of(sum.dtype));
  }
}

}  // namespace trtc
