// An epilogue with the tensors of one call, and the kernel that applies it to a finished sum.
#pragma once

#include <cuda_runtime_api.h>

#include "core/collective.h"

namespace trtc {

// A norm's weight or shift: one row, in the sum's type or in fp32.
struct Coefficients {
  const void* data = nullptr;
  bool is_fp32 = false;
};

struct BoundStep : Step {
  // The bias or the residual.
  const void* addend = nullptr;
  void* kept = nullptr;
  Coefficients weights, shift;
};

// All tensors are contiguous, and no result overlaps another tensor unless a function allows it.
struct BoundEpilogue {
  const void* input = nullptr;
  void* output = nullptr;
  DType dtype = DType::Float32;
  size_t elements = 0;
  // The elements in a row, which divides `elements`.
  size_t width = 1;
  int step_count = 0;
  BoundStep steps[kMaxSteps];
};

// An extra of a call: a tensor that only the epilogue reads.
struct Extra {
  const void* data = nullptr;
  DType dtype = DType::Float32;
  size_t elements = 0;
};

// Takes the extras and the kept results in the order of the steps. Throws Error if one does not fit the operand.
TRTC_EXPORT BoundEpilogue bind(const Epilogue& epilogue, const Operand& operand, const Extra* extras,
                               void* const* kept);

// The input may be the output.
TRTC_EXPORT void apply_epilogue(const BoundEpilogue& epilogue, cudaStream_t stream);

}  // namespace trtc
