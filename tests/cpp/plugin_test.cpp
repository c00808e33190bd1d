// The TensorRT adapters, under the sanitizers.
#include <random>

#include "driver.h"
#include "fused_call.h"
#include "include/trt_collectives.h"
#include "plugin_fields.h"

using namespace harness;
using driver::Buffer;
using driver::Field;
using nvinfer1::TensorRTPhase;

namespace {

constexpr int kFloat = static_cast<int>(nvinfer1::DataType::kFLOAT);

Buffer buffer_of(const Tensor& tensor) {
  return {reinterpret_cast<uintptr_t>(tensor.data()), kFloat, {static_cast<int64_t>(tensor.elements)}};
}

std::vector<Field> with(std::vector<Field> fields, const Field& replacement) {
  for (Field& field : fields) {
    if (std::get<0>(field) == std::get<0>(replacement)) field = replacement;
  }
  return fields;
}

void expect_refusal(const std::vector<Field>& fields, const std::string& fragment) {
  EXPECT(!driver::create(fields, TensorRTPhase::kRUNTIME), "a refusal for ", fragment);
  EXPECT(std::string(trtCollectivesLastError()).find(fragment) != std::string::npos, trtCollectivesLastError());
}

}  // namespace

TEST(plugin_lives_through_build_and_runtime) {
  const std::vector<Field> fields = fields_of(collective_on(world(), Kind::AllGather));
  const Tensor input(DType::Float32, {rank() + 1.0}), output(DType::Float32, world_size()), token(DType::Float32, 1);
  const std::vector<Buffer> inputs{buffer_of(input), buffer_of(token)}, outputs{buffer_of(output), buffer_of(token)};

  const driver::Layer layer(*driver::create(fields, TensorRTPhase::kBUILD), inputs);
  EXPECT(layer.output_types() == std::vector<int>(2, kFloat) && layer.output_shapes().size() == 2, "");
  const std::vector<Field> stored = layer.build(inputs, outputs, rank() == 0);
  EXPECT(stored == fields, "every field to be stored as it was given");
  EXPECT(rank() != 0 || output.read() == std::vector<double>(world_size(), 0), "the build to write zeros");

  driver::Context context(stored);
  EXPECT(trtCollectivesBeginCall(0) == 0 && context.enqueue(inputs, outputs, 0) != 0, "a failure before connect");
  EXPECT(
      trtCollectivesEndCall() != 0 && std::string(trtCollectivesLastError()).find("not connected") != std::string::npos,
      "");
  connect_group(world());
  EXPECT(context.enqueue(inputs, outputs, 0) == 0 && output.read().back() == world_size(), "");
}

TEST(plugin_runs_overlapped_through_the_c_interface) {
  connect_group(world());
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1), token(DType::Float32, 1);
  const std::vector<Buffer> inputs{buffer_of(input), buffer_of(token)};
  Collective sum = collective_on(world(), Kind::AllReduce, Reduction::Sum);
  sum.phase = Phase::Start, sum.slot = 0, sum.staging_bytes = 512;
  driver::Context start(fields_of(sum));
  sum.phase = Phase::Wait;
  driver::Context wait(fields_of(sum));

  const size_t bytes = 512;
  int64_t reservation = 0;
  EXPECT(trtCollectivesReserve(&bytes, 1, &reservation) == 0 && trtCollectivesBeginCall(reservation) == 0, "");
  EXPECT(start.enqueue(inputs, {buffer_of(token)}, 0) == 0, "");
  EXPECT(wait.enqueue(inputs, {buffer_of(output), buffer_of(token)}, 0) == 0 && trtCollectivesEndCall() == 0, "");
  EXPECT(output.read()[0] == world_size() && trtCollectivesDisconnect() == 0, "");
}

TEST(plugin_runs_fused_through_the_c_interface) {
  connect_group(world());
  FusedCall call(world());
  call.sum.epilogue = Epilogue("residual, keep, rms_norm 0 weight");
  const double part = 1.0 * (rank() == 0);
  const Tensor input(DType::Float32, {3 * part, -part}), residual(DType::Float32, {1.0, -3.0}),
      weight(DType::Float32, {2.0, 5.0});
  const Tensor normed(DType::Float32, 2), kept(DType::Float32, 2), token(DType::Float32, 1);
  const std::vector<Buffer> inputs{buffer_of(input), buffer_of(residual), buffer_of(weight), buffer_of(token)};
  const std::vector<Buffer> outputs{buffer_of(normed), buffer_of(kept), buffer_of(token)};

  const driver::Layer layer(*driver::create(fields_of(call.sum), TensorRTPhase::kBUILD), inputs);
  EXPECT(layer.output_types().size() == 3, "");
  driver::Context context(layer.build(inputs, outputs, true));
  EXPECT(context.enqueue(inputs, outputs, 0) == 0 && launches_on(Route::OneShot) == 1, "");
  EXPECT(kept.read() == std::vector<double>({4, -4}) && normed.read() == std::vector<double>({2, -5}), "");
}

TEST(fields_out_of_range_are_refused) {
  const std::vector<Field> valid = fields_of(collective_on({0}, Kind::AllReduce, Reduction::Sum));
  for (size_t index = 0; index < valid.size(); ++index) {
    const auto& [name, type, length, bytes] = valid[index];
    auto fewer = valid, twice = valid;
    fewer.erase(fewer.begin() + index);
    twice.push_back(valid[index]);
    expect_refusal(fewer, "'" + name + "' is missing");
    expect_refusal(twice, "'" + name + "' is given twice");
    expect_refusal(with(valid, {name, static_cast<int>(nvinfer1::PluginFieldType::kFLOAT16), length, bytes}),
                   "has type");
    expect_refusal(with(valid, {name, type, 0, ""}), "'" + name + "': has");
  }
  const std::pair<Field, const char*> cases[] = {
      {numbers<int32_t>("format", {3}), "has format 3"},
      {numbers<int32_t>("format", {1}), "'epilogue' is unknown"},
      {text("epilogue", "gelu"), "'gelu' is not one of bias"},
      {text("epilogue", "bias,"), "'' is not one of bias"},
      {text("epilogue", "bias weight"), "'weight' does not belong after bias"},
      {text("epilogue", "rms_norm weight"), "needs an epsilon"},
      {text("epilogue", "rms_norm -1"), "needs an epsilon"},
      {text("epilogue", "rms_norm 0 weight round"), "'round' does not belong"},
      {text("epilogue", "bias, bias, bias, bias, bias, bias, bias, bias, bias"), "at most 8 steps"},
      {text("kind", "scan"), "'scan' is not one of all_reduce"},
      {numbers<int32_t>("tensors", {0}), "tensors 0 is out of range"},
      {numbers<int32_t>("ranks", {0, 0}), "ranks must be distinct"},
      {numbers<int32_t>("position", {1}), "position 1 is outside"},
      {numbers<int32_t>("position", {0, 0}), "has 2 values"},
      {text("reduction", "none"), "does not suit"},
      {numbers<int32_t>("root", {1}), "root 1 is out of range"},
      {numbers<int64_t>("send_splits", {1}), "takes no splits"},
      {text("phase", "start"), "slot -1 is out of range"},
      {text("strategy", "copy_engine"), "does not suit"},
      {numbers<int64_t>("staging_bytes", {-1}), "out of range"},
  };
  for (const auto& [field, fragment] : cases) expect_refusal(with(valid, field), fragment);
  const auto greatest = with(valid, text("reduction", "max"));
  expect_refusal(with(greatest, text("epilogue", "bias")), "only a whole all-reduce that sums");
  expect_refusal(with(greatest, text("strategy", "fused")), "does not suit");
  auto extra = valid;
  extra.push_back(text("colour", "red"));
  expect_refusal(extra, "'colour' is unknown");
  EXPECT(driver::create(with(valid, text("kind", {"all_reduce\0", 11})), TensorRTPhase::kBUILD), "a NUL to be allowed");
}

TEST(fields_fuzzed_are_refused_or_usable) {
  std::mt19937 random(7);
  Collective exchange = collective_on({2, 0, 1}, Kind::AllToAll);
  exchange.send_splits = exchange.recv_splits = {1, 0, 4};
  Collective sum = collective_on({0, 1}, Kind::AllReduce, Reduction::Sum);
  sum.epilogue = Epilogue(kLlama);
  const std::vector<Field> seeds[] = {fields_of(exchange), fields_of(sum),
                                      fields_of(collective_on({0, 1}, Kind::ReduceScatter, Reduction::Avg))};
  const std::vector<Buffer> inputs(4, {0, kFloat, {-1, 3}});
  int accepted = 0, refused = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::vector<Field> fields = seeds[round % 3];
    for (int changes = 1 + random() % 3; changes > 0; --changes) {
      auto& [name, type, length, bytes] = fields[random() % fields.size()];
      // The length never claims more than there is: no parser could detect that.
      const int choice = random() % 8;
      if (choice < 4 && !bytes.empty()) bytes[random() % bytes.size()] = static_cast<char>(choice ? random() : 0xFF);
      if (choice == 4) length -= random() % 4;
      if (choice == 5) length += length, bytes += bytes;
      if (choice == 6) type = random() % 16, bytes.resize(bytes.size() * 8);
      if (choice == 7) name = std::get<0>(fields[random() % fields.size()]);
    }
    const auto plugin = driver::create(fields, TensorRTPhase::kBUILD);
    ++(plugin ? accepted : refused);
    if (plugin && std::get<3>(fields[2]) == std::get<3>(seeds[0][2])) driver::Layer(*plugin, inputs).output_shapes();
  }
  EXPECT(accepted > 100 && refused > 10'000, accepted, " ", refused);
}
