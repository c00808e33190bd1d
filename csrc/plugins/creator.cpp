// What IPluginRegistry::loadLibrary looks for.
#include <NvInferVersion.h>

#include "include/trt_collectives.h"
#include "plugins/guarded.h"
#include "plugins/plugin.h"

#if NV_TENSORRT_MAJOR < 11
#error "trt_collectives needs the headers of TensorRT 11 or later"
#endif

namespace trtc {
namespace {

using namespace nvinfer1;

class CollectiveCreator final : public IPluginCreatorV3One {
 public:
  const char* getPluginName() const noexcept override { return kPluginName; }
  const char* getPluginVersion() const noexcept override { return kPluginVersion; }
  const char* getPluginNamespace() const noexcept override { return kPluginNamespace; }
  const PluginFieldCollection* getFieldNames() noexcept override { return names_; }

  IPluginV3* createPlugin(const char*, const PluginFieldCollection* fields, TensorRTPhase phase) noexcept override {
    return guarded<IPluginV3*>(nullptr, [&] { return new CollectivePlugin(read_fields(fields), phase); });
  }

 private:
  WrittenFields declared_;
  const PluginFieldCollection* names_ = declared_.declare();
};

}  // namespace
}  // namespace trtc

extern "C" TRTC_EXPORT nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  // Never destroyed: the registry borrows it until the process ends.
  static nvinfer1::IPluginCreatorInterface* const creators[] = {new trtc::CollectiveCreator};
  count = std::size(creators);
  return creators;
}

extern "C" TRTC_EXPORT void setLoggerFinder(nvinfer1::ILoggerFinder*) {}

int32_t trtCollectivesTensorRtVersion() {
  return 10000 * NV_TENSORRT_MAJOR + 100 * NV_TENSORRT_MINOR + NV_TENSORRT_PATCH;
}
