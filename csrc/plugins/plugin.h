// A collective as a TensorRT layer.
//
//   inputs:  the tensors that travel, the epilogue's extras, then at least one more that the layer only has to follow
//   outputs: the results, as Collective::result_count has them, then a token
//
// For a tensor that an exchange receives, the input is an empty one: of its type, and with a 0 before its sizes.
//
// The token is one float that orders layers. Nothing reads its value, so it is never written.
#pragma once

#include <NvInferRuntime.h>

#include "plugins/fields.h"

namespace trtc {

constexpr const char* kPluginName = "Collective";
constexpr const char* kPluginVersion = "1";
constexpr const char* kPluginNamespace = "trt_collectives";

class CollectivePlugin final : public nvinfer1::IPluginV3,
                               public nvinfer1::IPluginV3OneCore,
                               public nvinfer1::IPluginV3OneBuild,
                               public nvinfer1::IPluginV3OneRuntime {
 public:
  using DataType = nvinfer1::DataType;
  using Desc = nvinfer1::PluginTensorDesc;
  using DynamicDesc = nvinfer1::DynamicPluginTensorDesc;
  using DimsExprs = nvinfer1::DimsExprs;

  CollectivePlugin(Launcher launcher, nvinfer1::TensorRTPhase phase) : launcher_(std::move(launcher)), phase_(phase) {}

  nvinfer1::IPluginCapability* getCapabilityInterface(nvinfer1::PluginCapabilityType type) noexcept override;
  nvinfer1::IPluginV3* clone() noexcept override;

  const char* getPluginName() const noexcept override { return kPluginName; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kPluginNamespace; }

  int32_t getNbOutputs() const noexcept override { return results() + 1; }
  int32_t getOutputDataTypes(DataType* outputs, int32_t output_count, const DataType* inputs,
                             int32_t input_count) const noexcept override;
  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs* shape_inputs,
                          int32_t shape_input_count, DimsExprs* outputs, int32_t output_count,
                          nvinfer1::IExprBuilder& builder) noexcept override;
  bool supportsFormatCombination(int32_t position, const DynamicDesc* tensors, int32_t input_count,
                                 int32_t output_count) noexcept override;
  int32_t configurePlugin(const DynamicDesc*, int32_t, const DynamicDesc*, int32_t) noexcept override { return 0; }

  int32_t onShapeChange(const Desc*, int32_t, const Desc*, int32_t) noexcept override { return 0; }
  int32_t enqueue(const Desc* input_descs, const Desc* output_descs, const void* const* inputs, void* const* outputs,
                  void* workspace, cudaStream_t stream) noexcept override;
  nvinfer1::IPluginV3* attachToContext(nvinfer1::IPluginResourceContext*) noexcept override { return clone(); }
  const nvinfer1::PluginFieldCollection* getFieldsToSerialize() noexcept override;

 private:
  int32_t tensors() const { return static_cast<int32_t>(launcher_.operand_count()); }
  int32_t extras() const { return static_cast<int32_t>(launcher_.extra_count()); }
  int32_t results() const { return static_cast<int32_t>(launcher_.result_count()); }
  size_t source_of(int32_t result) const { return launcher_.collective().source_of(result, launcher_.operand_count()); }
  void require_arity(int32_t input_count, int32_t output_count) const;

  Launcher launcher_;
  nvinfer1::TensorRTPhase phase_;
  WrittenFields written_;
};

}  // namespace trtc
