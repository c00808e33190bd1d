// What follows a sum on each rank: a short list of steps, each on the value that the step before it left.
//
// Engines and saved programs store it as text, such as "bias, residual, keep, rms_norm 1e-05 round weight".
// trt_collectives/ops/epilogue.py writes that text, and has the arithmetic of each step in PyTorch's terms.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "core/export.h"

namespace trtc {

constexpr int kMaxSteps = 8;

// Bias adds one row to each row, and Residual a tensor of the sum's size. Keep makes the value a further result.
enum class StepKind : uint8_t { Bias, Residual, Keep, RmsNorm, LayerNorm };
enum class Weight : uint8_t { None, Plain, PlusOne };

// Every step computes in fp32 and rounds its result to the sum's type.
struct Step {
  StepKind kind = StepKind::Keep;
  // The rest is for norms. Llama's rounds once more, before it multiplies by the weight.
  bool rounds_first = false;
  Weight weight = Weight::None;
  bool shifts = false;
  float epsilon = 0;

  bool is_norm() const { return kind == StepKind::RmsNorm || kind == StepKind::LayerNorm; }
};

class TRTC_EXPORT Epilogue {
 public:
  Epilogue() = default;
  // Throws Error.
  explicit Epilogue(std::string_view text);

  const std::string& text() const { return text_; }
  const std::vector<Step>& steps() const { return steps_; }
  bool empty() const { return steps_.empty(); }
  // How many tensors the steps read, and how many they keep.
  size_t extra_count() const;
  size_t kept_count() const;

 private:
  std::string text_ = "none";
  std::vector<Step> steps_;
};

}  // namespace trtc
