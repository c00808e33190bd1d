// Tells the host where a stream has got to. No host code runs in a replayed graph, so only a kernel can.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace trtc {

enum class Mark { Begin, End };

// `word` is in mapped memory. A begin sets it to a new value other than 0, and an end to 0.
void mark(Mark which, uint64_t* word, cudaStream_t stream);
void preload_mark();

}  // namespace trtc
