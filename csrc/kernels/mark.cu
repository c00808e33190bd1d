#include "kernels/mark.h"
#include "kernels/platform.cuh"

namespace trtc {
namespace {

struct Marking {
  Mark which;
  uint64_t* word;
};

// The time and not a count, which would have to be read across the bus.
__global__ void mark_kernel(const Marking marking) {
  store_relaxed(marking.word, marking.which == Mark::Begin ? static_cast<uint64_t>(nanoseconds()) | 1 : 0);
}

}  // namespace

void mark(Mark which, uint64_t* word, cudaStream_t stream) { launch(mark_kernel, 1, 1, stream, Marking{which, word}); }

void preload_mark() { preload(mark_kernel); }

}  // namespace trtc
