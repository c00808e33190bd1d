#pragma once

// Marks what the Python module and the tests call. The stable interface is include/trt_collectives.h.
#define TRTC_EXPORT __attribute__((visibility("default")))
