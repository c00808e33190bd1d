// One call of the fused all-reduce or of the epilogue alone, with results that each rank can compute by itself.
#pragma once

#include <deque>

#include "harness.h"

namespace harness {

constexpr DType kFloatTypes[] = {DType::Float32, DType::Float16, DType::BFloat16};
constexpr const char* kLlama = "residual, keep, rms_norm 1e-05 round weight";
constexpr const char* kEpilogues[] = {
    "none",
    "bias, residual",
    kLlama,
    "rms_norm 1e-06 1+weight, residual, keep, rms_norm 1e-06 1+weight",
    "keep, rms_norm 1e-06 weight, residual",
    "bias, residual, keep, layer_norm 1e-05 weight shift",
};

struct FusedCase {
  DType dtype = DType::Float32;
  size_t rows = 1, width = 8;
  std::string epilogue = "none";
  // Chooses the values.
  int seed = 0;
  // Starts every tensor one element after an aligned address.
  bool is_skewed = false;
  bool has_fp32_weights = false;
};
std::ostream& operator<<(std::ostream& stream, const FusedCase& shape);

// One rank's tensors.
class FusedTensors {
 public:
  FusedTensors(const FusedCase& shape, int rank, int ranks);

  BoundEpilogue bound() const;
  void launch(Collective collective, cudaStream_t stream) const;
  // Gives the input the values of another seed.
  void refill(int seed);
  void expect_right(bool is_from_nccl = false) const;
  // Of all results.
  std::string bits() const;

  Tensor& input() { return input_; }
  const Tensor& output() const { return results_.front(); }

 private:
  std::vector<double> input_of(int rank) const;
  std::vector<std::vector<double>> expected() const;
  Operand operand() const;

  FusedCase shape_;
  const int rank_, ranks_;
  const Epilogue epilogue_;
  Tensor input_;
  std::deque<Tensor> extra_tensors_, results_;
  std::vector<Extra> extras_;
  std::vector<void*> kept_;
};

// A captured graph of what `enqueue` puts on the stream.
class Graph {
 public:
  Graph(cudaStream_t stream, const std::function<void()>& enqueue);
  ~Graph();
  Graph(const Graph&) = delete;
  void replay() const { TRTC_CHECK(cudaGraphLaunch, executable_, stream_); }

 private:
  cudaStream_t stream_;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
};

// Holds back what is put on the stream next.
void delay(cudaStream_t stream, int microseconds);

}  // namespace harness
