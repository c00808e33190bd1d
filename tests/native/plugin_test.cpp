// The TensorRT adapters, under the sanitizers.
#include <random>

#include "driver.h"
#include "harness.h"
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
      {numbers<int32_t>("format", {2}), "has format 2"},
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
  auto extra = valid;
  extra.push_back(text("colour", "red"));
  expect_refusal(extra, "'colour' is unknown");
  EXPECT(driver::create(with(valid, text("kind", {"all_reduce\0", 11})), TensorRTPhase::kBUILD), "a NUL to be allowed");
}

TEST(fields_fuzzed_are_refused_or_usable) {
  std::mt19937 random(7);
  Collective exchange = collective_on({2, 0, 1}, Kind::AllToAll);
  exchange.send_splits = exchange.recv_splits = {1, 0, 4};
  const std::vector<Field> seeds[] = {fields_of(exchange),
                                      fields_of(collective_on({0, 1}, Kind::ReduceScatter, Reduction::Avg))};
  const std::vector<Buffer> inputs{{0, kFloat, {-1, 3}}, {0, kFloat, {1}}};
  int accepted = 0, refused = 0;
  for (int round = 0; round < 20'000; ++round) {
    std::vector<Field> fields = seeds[round % 2];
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
