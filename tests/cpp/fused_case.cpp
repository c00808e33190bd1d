#include "fused_case.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <numeric>
#include <random>
#include <thread>

namespace harness {
namespace {

double rounded(DType dtype, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == DType::Float32) return single;
  return dtype == DType::Float16 ? static_cast<float>(__half(single)) : static_cast<float>(__nv_bfloat16(single));
}

// They use every bit of the type, and their mean is not 0.
std::vector<double> random_values(DType dtype, size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<double> values(count);
  for (double& value : values) value = rounded(dtype, random() / 1.4e9 - 1);
  return values;
}

void normalize(DType dtype, const Step& norm, const double* weights, const double* shift, double* row, size_t width) {
  const double mean = norm.kind == StepKind::LayerNorm ? std::accumulate(row, row + width, 0.0) / width : 0;
  double variance = 0;
  for (size_t i = 0; i < width; ++i) variance += (row[i] - mean) * (row[i] - mean) / width;
  for (size_t i = 0; i < width; ++i) {
    double value = (row[i] - mean) / std::sqrt(variance + norm.epsilon);
    if (norm.rounds_first) value = rounded(dtype, value);
    if (weights) value *= weights[i] + (norm.weight == Weight::PlusOne);
    row[i] = rounded(dtype, shift ? value + shift[i] : value);
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const FusedCase& shape) {
  return stream << name_of(shape.dtype) << " " << shape.rows << " x " << shape.width << " '" << shape.epilogue
                << "' seed " << shape.seed << (shape.is_skewed ? " skewed" : "");
}

FusedTensors::FusedTensors(const FusedCase& shape, int rank, int ranks)
    : shape_(shape),
      rank_(rank),
      ranks_(ranks),
      epilogue_(shape.epilogue),
      input_(shape.dtype, shape.rows * shape.width, shape.is_skewed) {
  const auto add_extra = [&](DType dtype, size_t elements) {
    Tensor& extra = extra_tensors_.emplace_back(dtype, elements, shape.is_skewed);
    extra.write(random_values(dtype, elements, 1'000'000 + extras_.size()));
    extras_.push_back({extra.data(), dtype, elements});
  };
  const auto add_result = [&] { return results_.emplace_back(shape.dtype, input_.elements, shape.is_skewed).data(); };
  add_result();
  for (const Step& step : epilogue_.steps()) {
    if (step.kind == StepKind::Bias) add_extra(shape.dtype, shape.width);
    if (step.kind == StepKind::Residual) add_extra(shape.dtype, input_.elements);
    if (step.kind == StepKind::Keep) kept_.push_back(add_result());
    for (const bool has : {step.weight != Weight::None, step.shifts}) {
      if (has) add_extra(shape.has_fp32_weights ? DType::Float32 : shape.dtype, shape.width);
    }
  }
  refill(shape.seed);
}

std::vector<double> FusedTensors::input_of(int rank) const {
  return random_values(shape_.dtype, input_.elements, 16 * shape_.seed + rank);
}

void FusedTensors::refill(int seed) {
  shape_.seed = seed;
  input_.write(input_of(rank_));
}

Operand FusedTensors::operand() const {
  const auto width = static_cast<int64_t>(shape_.width);
  return {input_.data(), output().data(), shape_.dtype, static_cast<int64_t>(shape_.rows), width, width};
}

BoundEpilogue FusedTensors::bound() const { return trtc::bind(epilogue_, operand(), extras_.data(), kept_.data()); }

void FusedTensors::launch(Collective collective, cudaStream_t stream) const {
  collective.epilogue = epilogue_;
  Launcher launcher(collective, 1);
  launcher.operands()[0] = operand();
  launcher.extras() = extras_;
  launcher.kept() = kept_;
  launcher.launch(stream);
}

std::vector<std::vector<double>> FusedTensors::expected() const {
  const DType dtype = shape_.dtype;
  std::vector<double> value = input_of(0);
  for (int rank = 1; rank < ranks_; ++rank) {
    const std::vector<double> terms = input_of(rank);
    for (size_t i = 0; i < value.size(); ++i) value[i] = rounded(DType::Float32, value[i] + terms[i]);
  }
  for (double& element : value) element = rounded(dtype, element);

  std::vector<std::vector<double>> results(1);
  auto extra = extra_tensors_.begin();
  const auto next_if = [&](bool has) { return has ? extra++->read() : std::vector<double>{}; };
  for (const Step& step : epilogue_.steps()) {
    if (step.kind == StepKind::Keep) {
      results.push_back(value);
    } else if (step.is_norm()) {
      const auto weights = next_if(step.weight != Weight::None), shift = next_if(step.shifts);
      for (size_t start = 0; start < value.size(); start += shape_.width) {
        normalize(dtype, step, weights.empty() ? nullptr : weights.data(), shift.empty() ? nullptr : shift.data(),
                  &value[start], shape_.width);
      }
    } else {
      const auto addend = next_if(true);
      for (size_t i = 0; i < value.size(); ++i) value[i] = rounded(dtype, value[i] + addend[i % addend.size()]);
    }
  }
  results[0] = value;
  return results;
}

// Sums are exact. A norm's statistics are in fp32, so now and then a 16-bit result rounds the other way. A missing or
// added rounding would do that to a quarter of them.
void FusedTensors::expect_right(bool is_from_nccl) const {
  const bool has_norm = shape_.epilogue.find("norm") != std::string::npos;
  const double step = shape_.dtype == DType::Float32 ? 1e-5 : shape_.dtype == DType::Float16 ? 0x1p-10 : 0x1p-7;
  // NCCL adds in an order of its own, and rounds after each addition.
  const bool sum_is_exact = !is_from_nccl || ranks_ <= 2;
  const double tolerance = !sum_is_exact ? 2 * ranks_ * step : has_norm ? 2 * step : 0;
  const auto all_wanted = expected();
  for (size_t result = 0; result < results_.size(); ++result) {
    const std::vector<double>&want = all_wanted[result], got = results_[result].read();
    size_t inexact = 0;
    for (size_t i = 0; i < want.size(); ++i) {
      EXPECT(std::abs(got[i] - want[i]) <= tolerance * (2 + std::abs(want[i])), shape_, " on rank ", rank_, " of ",
             ranks_, ", result ", result, " at ", i, ": ", got[i], " for ", want[i]);
      inexact += got[i] != want[i];
    }
    EXPECT(shape_.dtype == DType::Float32 || !sum_is_exact || inexact <= 2 + want.size() / 50, shape_, ": ", inexact);
  }
  EXPECT(input_.read() == input_of(rank_), "the input to be unchanged");
}

std::string FusedTensors::bits() const {
  std::string all;
  for (const Tensor& result : results_) all += result.read_bytes();
  return all;
}

Graph::Graph(cudaStream_t stream, const std::function<void()>& enqueue) : stream_(stream) {
  TRTC_CHECK(cudaStreamBeginCapture, stream, cudaStreamCaptureModeGlobal);
  enqueue();
  TRTC_CHECK(cudaStreamEndCapture, stream, &graph_);
  TRTC_CHECK(cudaGraphInstantiate, &executable_, graph_, 0);
}

Graph::~Graph() {
  cudaGraphExecDestroy(executable_);
  cudaGraphDestroy(graph_);
}

void delay(cudaStream_t stream, int microseconds) {
  const cudaHostFn_t sleep = [](void* time) {
    std::this_thread::sleep_for(std::chrono::microseconds(reinterpret_cast<intptr_t>(time)));
  };
  TRTC_CHECK(cudaLaunchHostFunc, stream, sleep, reinterpret_cast<void*>(intptr_t{microseconds}));
}

}  // namespace harness
