#include "plugins/fields.h"

#include <cstring>
#include <map>
#include <type_traits>

#include "core/error.h"

namespace trtc {
namespace {

using nvinfer1::PluginField;
using nvinfer1::PluginFieldCollection;
using nvinfer1::PluginFieldType;

constexpr int32_t kMaxTensors = 1 << 16;

// The one list of fields, for reading and for writing. "format" comes before it. A field that an older format lacks
// keeps the default of its member.
template <typename Description, typename Visit>
void for_each_field(int32_t format, Description& collective, int32_t& tensors, Visit visit) {
  visit("kind", collective.kind);
  visit("tensors", tensors);
  visit("ranks", collective.ranks);
  visit("position", collective.position);
  visit("reduction", collective.reduction);
  visit("root", collective.root);
  visit("send_splits", collective.send_splits);
  visit("recv_splits", collective.recv_splits);
  visit("phase", collective.phase);
  visit("strategy", collective.strategy);
  visit("slot", collective.slot);
  visit("staging_bytes", collective.staging_bytes);
  visit("serial", collective.serial);
  if (format < 2) return;
  visit("epilogue", collective.epilogue);
  visit("source", collective.source);
  visit("sends_to", collective.sends_to);
  visit("receives_from", collective.receives_from);
}

template <typename Element>
constexpr PluginFieldType kTypeOf = std::is_same_v<Element, char>      ? PluginFieldType::kCHAR
                                    : std::is_same_v<Element, int32_t> ? PluginFieldType::kINT32
                                                                       : PluginFieldType::kINT64;

template <typename Element>
PluginField field_of(const char* name, const Element* data, size_t length) {
  return {name, data, kTypeOf<Element>, static_cast<int32_t>(length)};
}

// An empty list is stored as a lone -1, so that nothing rests on how TensorRT treats a field without data.
template <typename Element>
PluginField field_of(const char* name, const std::vector<Element>& values) {
  static constexpr Element kEmpty = -1;
  return values.empty() ? field_of(name, &kEmpty, 1) : field_of(name, values.data(), values.size());
}

// Likewise, empty text is a lone NUL.
PluginField field_of(const char* name, const std::string& text) {
  return field_of(name, text.c_str(), text.size() + text.empty());
}

PluginField field_of(const char* name, const Epilogue& epilogue) { return field_of(name, epilogue.text()); }

template <typename Value>
PluginField field_of(const char* name, const Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    return field_of(name, name_of(value).data(), name_of(value).size());
  } else {
    return field_of(name, &value, 1);
  }
}

// Copies, since the data is borrowed and may be unaligned.
template <typename Element>
std::vector<Element> elements_of(const PluginField& field) {
  if (field.type != kTypeOf<Element>) {
    fail("has type ", static_cast<int>(field.type), " instead of ", static_cast<int>(kTypeOf<Element>));
  }
  if (field.length <= 0 || !field.data) fail("has no data");
  std::vector<Element> elements(static_cast<size_t>(field.length));
  std::memcpy(elements.data(), field.data, elements.size() * sizeof(Element));
  return elements;
}

template <typename Element>
void read(const PluginField& field, std::vector<Element>& values) {
  values = elements_of<Element>(field);
  if (values == std::vector<Element>{-1}) values.clear();
}

std::string text_of(const PluginField& field) {
  const std::vector<char> text = elements_of<char>(field);
  return {text.begin(), text.end() - (text.back() == '\0')};
}

void read(const PluginField& field, std::string& text) { text = text_of(field); }
void read(const PluginField& field, Epilogue& epilogue) { epilogue = Epilogue(text_of(field)); }

template <typename Value>
void read(const PluginField& field, Value& value) {
  if constexpr (std::is_enum_v<Value>) {
    value = parse<Value>(text_of(field));
  } else {
    if (field.length != 1) fail("has ", field.length, " values instead of 1");
    value = elements_of<Value>(field).front();
  }
}

std::map<std::string_view, PluginField> by_name(const PluginFieldCollection* collection) {
  if (!collection || collection->nbFields <= 0 || !collection->fields) fail("there are no fields");
  std::map<std::string_view, PluginField> fields;
  for (int32_t i = 0; i < collection->nbFields; ++i) {
    const PluginField& field = collection->fields[i];
    if (!field.name) fail("field ", i, " has no name");
    if (!fields.emplace(field.name, field).second) fail("field '", field.name, "' is given twice");
  }
  return fields;
}

}  // namespace

Launcher read_fields(const PluginFieldCollection* collection) {
  auto unread = by_name(collection);
  const auto take = [&](const char* name, auto& value) {
    const auto entry = unread.extract(name);
    if (entry.empty()) fail("field '", name, "' is missing");
    try {
      read(entry.mapped(), value);
    } catch (const Error& error) {
      fail("field '", name, "': ", error.what());
    }
  };

  int32_t format = 0;
  take("format", format);
  if (format > kFieldFormat) {
    fail("the engine has format ", format, ", but this trt_collectives reads up to ", kFieldFormat, "; upgrade it");
  }
  if (format < 1) fail("format ", format, " is out of range");

  Collective collective;
  int32_t tensors = 0;
  for_each_field(format, collective, tensors, take);
  if (!unread.empty()) fail("field '", unread.begin()->first, "' is unknown");
  if (tensors < 1 || tensors > kMaxTensors) fail("tensors ", tensors, " is out of range");
  return Launcher(std::move(collective), static_cast<size_t>(tensors));
}

const PluginFieldCollection* WrittenFields::write(const Launcher& launcher) {
  tensors_ = static_cast<int32_t>(launcher.operand_count());
  fields_ = {field_of("format", kFieldFormat)};
  for_each_field(kFieldFormat, launcher.collective(), tensors_,
                 [this](const char* name, const auto& value) { fields_.push_back(field_of(name, value)); });
  collection_ = {static_cast<int32_t>(fields_.size()), fields_.data()};
  return &collection_;
}

const PluginFieldCollection* WrittenFields::declare() {
  Collective example;
  example.kind = Kind::AllGather;
  example.ranks = {0};
  write(Launcher(example, 1));
  for (PluginField& field : fields_) field = {field.name, nullptr, field.type, 0};
  return &collection_;
}

}  // namespace trtc
