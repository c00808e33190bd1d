// The plugin's fields: what a converter passes in, and all that an engine stores.
#pragma once

#include <NvInferRuntime.h>

#include <vector>

#include "core/launcher.h"

namespace trtc {

// Raise this when a field is added or changes meaning, and keep reading every older format.
constexpr int32_t kFieldFormat = 2;

// Checks every field's presence, type, length and range. Throws Error.
Launcher read_fields(const nvinfer1::PluginFieldCollection* fields);

// Fields that point into this object and the launcher, so it is rebuilt rather than copied.
class WrittenFields {
 public:
  WrittenFields() = default;
  WrittenFields(const WrittenFields&) = delete;
  WrittenFields& operator=(const WrittenFields&) = delete;

  const nvinfer1::PluginFieldCollection* write(const Launcher& launcher);
  // Names and types without data, as a creator lists them.
  const nvinfer1::PluginFieldCollection* declare();

 private:
  int32_t tensors_ = 0;
  std::vector<nvinfer1::PluginField> fields_;
  nvinfer1::PluginFieldCollection collection_;
};

}  // namespace trtc
