#include "core/error.h"

#include <cstdio>

namespace trtc {

void log_error(const char* message) noexcept { std::fprintf(stderr, "trt_collectives: %s\n", message); }

std::string& last_error() {
  thread_local std::string message;
  return message;
}

}  // namespace trtc
