#include "core/error.h"
#include "kernels/epilogue.h"

namespace trtc {

BoundEpilogue bind(const Epilogue& epilogue, const Operand& operand, const Extra* extras, void* const* kept) {
  const DType dtype = operand.dtype;
  if (dtype != DType::Float32 && dtype != DType::Float16 && dtype != DType::BFloat16) {
    fail("a fused all-reduce takes float32, float16 or bfloat16, not ", name_of(dtype));
  }
  BoundEpilogue bound{
      operand.input, operand.output, dtype, operand.elements(), static_cast<size_t>(operand.width), 0, {}};
  if (operand.width < 0 || (bound.elements > 0 && (bound.width == 0 || bound.elements % bound.width != 0))) {
    fail(bound.elements, " elements are not rows of ", operand.width);
  }

  const auto take = [&](const char* role, size_t elements, bool may_be_fp32) {
    const Extra& extra = *extras++;
    if (extra.elements != elements) fail("the ", role, " has ", extra.elements, " elements instead of ", elements);
    if (extra.dtype != dtype && !(may_be_fp32 && extra.dtype == DType::Float32)) {
      fail("the ", role, " is ", name_of(extra.dtype), ", but the sum is ", name_of(dtype));
    }
    return Coefficients{extra.data, extra.dtype == DType::Float32};
  };
  for (const Step& description : epilogue.steps()) {
    BoundStep& step = bound.steps[bound.step_count++];
    static_cast<Step&>(step) = description;
    if (step.kind == StepKind::Bias) step.addend = take("bias", bound.width, false).data;
    if (step.kind == StepKind::Residual) step.addend = take("residual", bound.elements, false).data;
    if (step.kind == StepKind::Keep) step.kept = *kept++;
    if (step.weight != Weight::None) step.weights = take("weight", bound.width, true);
    if (step.shifts) step.shift = take("shift", bound.width, true);
  }
  return bound;
}

}  // namespace trtc
