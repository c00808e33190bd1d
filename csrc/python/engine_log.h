// Torch-TensorRT 2.14's C++ runtime drops the result of enqueueV3, and gives no access to its contexts. All that is
// left of a refusal is the error that TensorRT logs on the calling thread, which that runtime writes to std::cerr.
#pragma once

#include <optional>
#include <string>

namespace trtc {

// From now on, keeps the first such error of this thread. It also fails the current call, if there is one.
void listen_to_engine_log();
std::optional<std::string> stop_listening_to_engine_log();

}  // namespace trtc
