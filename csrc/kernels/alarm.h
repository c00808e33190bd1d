// How a kernel tells the host that a peer is late. No host code runs in a replayed graph, so only the kernel can know.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace trtc {

// One word, so that the host never reads half of a report.
struct Stall {
  int32_t serial;
  // The watchdog's number for the group.
  uint16_t group;
  // The position in that group of a rank whose data has not come.
  uint8_t missing;
  bool has_happened;
};
static_assert(sizeof(Stall) == sizeof(uint64_t));

// In host memory that the device can reach. Each side accesses the words atomically.
struct Alarm {
  uint64_t timeout_nanoseconds;
  // A Stall.
  uint64_t report;
};

}  // namespace trtc
