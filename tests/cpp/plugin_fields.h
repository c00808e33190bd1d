// The plugin's fields, written without the product's writer.
#pragma once

#include "core/collective.h"
#include "driver.h"

template <typename Number>
driver::Field numbers(const char* name, std::vector<Number> values) {
  if (values.empty()) values = {-1};
  const auto type = sizeof(Number) == 4 ? nvinfer1::PluginFieldType::kINT32 : nvinfer1::PluginFieldType::kINT64;
  return {name, static_cast<int>(type), values.size(),
          std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(Number))};
}

inline driver::Field text(const char* name, std::string_view value) {
  return {name, static_cast<int>(nvinfer1::PluginFieldType::kCHAR), value.size(), std::string(value)};
}

inline std::vector<driver::Field> fields_of(const trtc::Collective& collective) {
  using trtc::name_of;
  return {numbers<int32_t>("format", {2}),
          text("kind", name_of(collective.kind)),
          numbers<int32_t>("tensors", {1}),
          numbers("ranks", collective.ranks),
          numbers<int32_t>("position", {collective.position}),
          text("reduction", name_of(collective.reduction)),
          numbers<int32_t>("root", {collective.root}),
          numbers("send_splits", collective.send_splits),
          numbers("recv_splits", collective.recv_splits),
          text("phase", name_of(collective.phase)),
          text("strategy", name_of(collective.strategy)),
          numbers<int32_t>("slot", {collective.slot}),
          numbers<int64_t>("staging_bytes", {collective.staging_bytes}),
          numbers<int32_t>("serial", {collective.serial}),
          text("epilogue", collective.epilogue.text()),
          text("source", collective.source.empty() ? std::string(1, '\0') : collective.source),
          numbers("sends_to", collective.sends_to),
          numbers("receives_from", collective.receives_from)};
}
