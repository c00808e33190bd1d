#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <sstream>
#include <stdexcept>
#include <string>

#include "core/export.h"

namespace trtc {

struct TRTC_EXPORT Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) fail(call, " failed: ", cudaGetErrorString(status));
}

inline void check(ncclResult_t status, const char* call) {
  if (status != ncclSuccess) fail(call, " failed: ", ncclGetErrorString(status), " ", ncclGetLastError(nullptr));
}

// Writes to standard error. TensorRT's logger is valid only on its own threads, and drops our text.
TRTC_EXPORT void log_error(const char* message) noexcept;

// This thread's last failure behind an interface that can only return a status or null.
std::string& last_error();

}  // namespace trtc

#define TRTC_CHECK(function, ...) ::trtc::check(function(__VA_ARGS__), #function)
