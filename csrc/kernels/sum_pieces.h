// The local half of a copy-engine reduce-scatter: output[i] = (piece 0 [i] + piece 1 [i] + ...) / divisor.
#pragma once

#include <cuda_runtime_api.h>

#include "core/collective.h"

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

}  // namespace trtc
