// The DecodeAttention plugin, under the sanitizers.
#include <cmath>
#include <utility>

#include "attention_case.h"
#include "core/call.h"
#include "fake/control.h"
#include "include/trt_collectives.h"
#include "plugin_fields.h"

using namespace harness;
using driver::Buffer;
using driver::Field;
using nvinfer1::DataType;
using nvinfer1::TensorRTPhase;

namespace {

constexpr const char* kName = "DecodeAttention";

Field integer(const char* name, int32_t value) { return numbers<int32_t>(name, {value}); }

Field real(const char* name, float value) {
  return {name, static_cast<int>(nvinfer1::PluginFieldType::kFLOAT32), 1,
          std::string(reinterpret_cast<const char*>(&value), sizeof value)};
}

std::vector<Field> fields_of(const AttentionLayer& layer) {
  return {integer("format", 1),
          integer("cache", layer.cache),
          integer("slots", layer.slots),
          integer("max_length", layer.max_length),
          integer("heads", layer.heads),
          integer("kv_heads", layer.kv_heads),
          integer("head_dim", layer.head_dim),
          integer("v_head_dim", layer.v_head_dim),
          integer("window", layer.window),
          integer("chunk", layer.chunk),
          integer("rotary_dim", layer.rotary_dim),
          integer("has_sinks", layer.has_sinks),
          real("scale", layer.scale),
          real("softcap", layer.softcap),
          text("norm", layer.norm.text())};
}

Buffer buffer_of(const Tensor& tensor, int64_t rows) {
  const std::map<DType, DataType> types{{DType::Float32, DataType::kFLOAT},
                                        {DType::Float16, DataType::kHALF},
                                        {DType::Int32, DataType::kINT32},
                                        {DType::Int64, DataType::kINT64}};
  return {reinterpret_cast<uintptr_t>(tensor.data()),
          static_cast<int>(types.at(tensor.dtype)),
          {rows, 1, static_cast<int64_t>(tensor.elements) / rows}};
}

std::vector<Buffer> inputs_of(const AttentionCase& tensors) {
  std::vector<Buffer> inputs;
  for (const Tensor& input : tensors.inputs)
    inputs.push_back(buffer_of(input, inputs.empty() ? tensors.rows.size() : 1));
  return inputs;
}

bool last_error_has(const std::string& fragment) {
  return std::string(trtCollectivesLastError()).find(fragment) != std::string::npos;
}

void expect_refusal(const std::vector<Field>& fields, const std::string& fragment) {
  EXPECT(!driver::create(fields, TensorRTPhase::kRUNTIME, kName), "a refusal for ", fragment);
  EXPECT(last_error_has("the DecodeAttention plugin refuses") && last_error_has(fragment), trtCollectivesLastError());
}

}  // namespace

TEST(fields_of_attention_live_through_build_and_runtime) {
  fake_set("multiprocessors", 8);
  AttentionLayer windowed = with_all_options(attention_layer(2, 1, 8, 16));
  windowed.window = 430, windowed.chunk = 435;
  for (const AttentionLayer& description : {attention_layer(2, 1, 8, 16), windowed}) {
    const AttentionCase tensors(description, DType::Float16, {{1, 9, 439}, {0, 0, 7}});
    const std::vector<Field> fields = fields_of(description);
    const std::vector<Buffer> inputs = inputs_of(tensors), outputs{buffer_of(tensors.output, 2)};
    std::vector<Buffer> dynamic = inputs;
    std::get<2>(dynamic[0])[0] = -1;

    const driver::Layer layer(*driver::create(fields, TensorRTPhase::kBUILD, kName), dynamic);
    const std::vector<driver::Expression> shape{{{"input", 0, 0}}, {{"constant", 1, 0}}, {{"constant", 32, 0}}};
    EXPECT(layer.plugin_name() == kName && layer.output_types() == std::vector{std::get<1>(inputs[0])}, "");
    EXPECT(layer.output_shapes().at(0) == shape, "");
    const long launches = fake_get("cudaLaunchKernel");
    EXPECT(layer.build(inputs, outputs, true) == fields, "every field to be stored as it was given");
    EXPECT(tensors.output.read() == std::vector<double>(64) && fake_get("cudaLaunchKernel") == launches,
           "the build only to write zeros");

    driver::Context context(fields, kName);
    const auto workspace = reinterpret_cast<uintptr_t>(tensors.workspace.data());
    EXPECT(tensors.workspace.elements > 0 && context.workspace_size(inputs, outputs) == tensors.workspace.elements, "");
    EXPECT(context.enqueue(inputs, outputs, workspace) == 0, "a run outside any call");
    tensors.expect_right();

    EXPECT(trtCollectivesBeginCall(0) == 0 && context.enqueue(inputs, outputs, workspace) == 0, "");
    EXPECT(context.enqueue(inputs, outputs, 0) != 0 && trtCollectivesEndCall() != 0, "");
    EXPECT(last_error_has("needs a workspace"), trtCollectivesLastError());
    tensors.expect_right();
  }
  fake_set("multiprocessors", 0);
}

TEST(fields_of_attention_decide_the_inputs) {
  const AttentionCase tensors(with_all_options(attention_layer(2, 1, 8, 8)), DType::Float16, {{0, 0, 0}});
  const auto plugin = driver::create(fields_of(tensors.layer), TensorRTPhase::kBUILD, kName);
  const auto is_refused = [&](const std::vector<Buffer>& inputs) {
    try {
      driver::Layer(*plugin, inputs).build(inputs, {buffer_of(tensors.output, 1)}, false);
      return false;
    } catch (const std::runtime_error&) {
      return true;
    }
  };
  std::vector<Buffer> inputs = inputs_of(tensors);
  EXPECT(!is_refused(inputs), "");
  for (Buffer& input : inputs) {
    const int type = std::exchange(std::get<1>(input), static_cast<int>(DataType::kBF16));
    EXPECT(is_refused(inputs), "for input ", &input - inputs.data());
    std::get<1>(input) = type;
  }
  inputs.pop_back();
  EXPECT(is_refused(inputs), "for a missing input");
}

TEST(fields_of_attention_out_of_range_are_refused) {
  const std::vector<Field> valid = fields_of(attention_layer(4, 2, 8, 8));
  const auto with = [&](const Field& replacement) {
    std::vector<Field> fields = valid;
    for (Field& field : fields) {
      if (std::get<0>(field) == std::get<0>(replacement)) field = replacement;
    }
    return fields;
  };
  for (size_t index = 0; index < valid.size(); ++index) {
    const auto& [name, type, length, bytes] = valid[index];
    auto fewer = valid;
    fewer.erase(fewer.begin() + index);
    expect_refusal(fewer, "'" + name + "' is missing");
    expect_refusal(with({name, static_cast<int>(nvinfer1::PluginFieldType::kFLOAT16), length, bytes}), "has type");
    if (type == std::get<1>(valid[0])) expect_refusal(with(integer(name.c_str(), -1)), name + " -1 is out of range");
  }
  const std::pair<Field, const char*> cases[] = {
      {integer("format", 2), "has format 2"},
      {integer("slots", 65536), "slots 65536 is out of range"},
      {integer("max_length", INT32_MAX), "max_length 2147483647 is out of range"},
      {integer("heads", 5), "does not divide"},
      {integer("kv_heads", 0), "kv_heads 0 is out of range"},
      {integer("head_dim", 513), "head_dim 513 is out of range, which is 1 to 512"},
      {integer("v_head_dim", 513), "v_head_dim 513 is out of range"},
      {integer("rotary_dim", 3), "is odd"},
      {integer("rotary_dim", 10), "rotary_dim 10 is out of range"},
      {integer("has_sinks", 2), "has_sinks 2 is out of range"},
      {real("scale", NAN), "is not finite"},
      {real("softcap", -1), "softcap -1 is out of range"},
      {real("softcap", INFINITY), "softcap inf is out of range"},
      {text("norm", "rms_norm 0"), "is not one rms_norm"},
      {text("norm", "rms_norm 0 weight shift"), "is not one rms_norm"},
      {text("norm", "layer_norm 0 weight"), "is not one rms_norm"},
      {text("norm", "rms_norm 0 weight, keep"), "is not one rms_norm"},
  };
  for (const auto& [field, fragment] : cases) expect_refusal(with(field), fragment);
  auto extra = valid;
  extra.push_back(text("colour", "red"));
  expect_refusal(extra, "'colour' is unknown");
}
