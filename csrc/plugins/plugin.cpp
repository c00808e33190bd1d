#include "plugins/plugin.h"

#include <algorithm>

#include "plugins/guarded.h"

namespace trtc {
namespace {

using namespace nvinfer1;

Operand operand_of(const PluginTensorDesc& desc, const void* input, void* output) {
  Operand operand{input, output, require_dtype(desc.type), desc.dims.nbDims > 0 ? desc.dims.d[0] : 1, 1};
  for (int32_t i = 1; i < desc.dims.nbDims; ++i) operand.row_elements *= desc.dims.d[i];
  if (desc.dims.nbDims > 0) operand.width = desc.dims.d[desc.dims.nbDims - 1];
  return operand;
}

// Turns the sizes of the input that stands for a received tensor into that tensor's.
template <typename Sizes>
Sizes without_leading_zero(Sizes sizes) {
  if (sizes.nbDims == 0) fail("the input for a received tensor needs a 0 before its sizes");
  std::copy(sizes.d + 1, sizes.d + sizes.nbDims, sizes.d);
  --sizes.nbDims;
  return sizes;
}

DimsExprs result_shape(const Collective& collective, DimsExprs shape, IExprBuilder& builder) {
  if (collective.kind == Kind::Exchange) return without_leading_zero(shape);
  const RowRule rule = collective.row_rule();
  if (!rule.applies) return shape;
  if (shape.nbDims == 0) {
    if (rule.splits_input) fail(name_of(collective.kind), " cannot split a 0-d tensor");
    shape = {1, {builder.constant(1)}};
  }
  const IDimensionExpr*& rows = shape.d[0];
  if (rule.fixed) rows = builder.constant(*rule.fixed);
  if (rule.times != 1) rows = builder.operation(DimensionOperation::kPROD, *rows, *builder.constant(rule.times));
  if (rule.divided_by != 1)
    rows = builder.operation(DimensionOperation::kFLOOR_DIV, *rows, *builder.constant(rule.divided_by));
  return shape;
}

}  // namespace

const PluginFieldCollection* CollectivePlugin::declare(WrittenFields& fields) {
  Collective example;
  example.kind = Kind::AllGather;
  example.ranks = {0};
  fields.write(Launcher(example, 1));
  return fields.without_data();
}

IPluginV3* CollectivePlugin::clone() noexcept {
  return guarded<IPluginV3*>(kName, nullptr, [this] { return new CollectivePlugin(launcher_, phase_); });
}

void CollectivePlugin::require_arity(int32_t input_count, int32_t output_count) const {
  if (input_count <= tensors() + extras() || output_count != getNbOutputs()) {
    fail("expected more than ", tensors() + extras(), " inputs and ", getNbOutputs(), " outputs, not ", input_count,
         " and ", output_count);
  }
}

int32_t CollectivePlugin::getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                                             int32_t input_count) const noexcept {
  return guarded(kName, 1, [&] {
    require_arity(input_count, output_count);
    for (int32_t i = 0; i < input_count; ++i) require_dtype(inputs[i]);
    for (int32_t i = 0; i < results(); ++i) outputs[i] = inputs[source_of(i)];
    outputs[results()] = DataType::kFLOAT;
    return 0;
  });
}

int32_t CollectivePlugin::getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t,
                                          DimsExprs* outputs, int32_t output_count, IExprBuilder& builder) noexcept {
  return guarded(kName, 1, [&] {
    require_arity(input_count, output_count);
    for (int32_t i = 0; i < results(); ++i)
      outputs[i] = result_shape(launcher_.collective(), inputs[source_of(i)], builder);
    outputs[results()] = {1, {builder.constant(1)}};
    return 0;
  });
}

bool CollectivePlugin::supportsFormatCombination(int32_t position, const DynamicDesc* tensors, int32_t input_count,
                                                 int32_t) noexcept {
  const Desc& desc = tensors[position].desc;
  if (desc.format != TensorFormat::kLINEAR) return false;
  if (position < input_count) return dtype_of(desc.type).has_value();
  const int32_t output = position - input_count;
  return desc.type == (output < results() ? tensors[source_of(output)].desc.type : DataType::kFLOAT);
}

int32_t CollectivePlugin::enqueue(const Desc* input_descs, const Desc* output_descs, const void* const* inputs,
                                  void* const* outputs, void*, cudaStream_t stream) noexcept try {
  // The builder may time a layer on made-up data, and on this rank alone.
  if (phase_ == TensorRTPhase::kBUILD) {
    for (int32_t i = 0; i < results(); ++i) {
      const size_t bytes = operand_of(output_descs[i], nullptr, nullptr).input_bytes();
      if (bytes > 0) TRTC_CHECK(cudaMemsetAsync, outputs[i], 0, bytes, stream);
    }
    return 0;
  }
  const Collective& collective = launcher_.collective();
  const auto only_leaving = static_cast<int32_t>(collective.only_leaving(launcher_.operand_count()));
  for (int32_t i = 0; i < tensors(); ++i) {
    Desc desc = input_descs[i];
    if (!collective.has_input(i)) desc.dims = without_leading_zero(desc.dims);
    const int32_t result = i - only_leaving;
    launcher_.operands()[i] =
        operand_of(desc, inputs[i], result >= 0 && result < results() ? outputs[result] : nullptr);
  }
  for (int32_t i = 0; i < extras(); ++i) {
    const Operand extra = operand_of(input_descs[tensors() + i], inputs[tensors() + i], nullptr);
    launcher_.extras()[i] = {extra.input, extra.dtype, extra.elements()};
  }
  for (int32_t i = tensors(); i < results(); ++i) launcher_.kept()[i - tensors()] = outputs[i];
  launcher_.launch(stream);
  return 0;
} catch (const std::exception& error) {
  return failed_enqueue(error);
}

const PluginFieldCollection* CollectivePlugin::getFieldsToSerialize() noexcept {
  return guarded<const PluginFieldCollection*>(kName, nullptr, [this] { return written_.write(launcher_); });
}

}  // namespace trtc
