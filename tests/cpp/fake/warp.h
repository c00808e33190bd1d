// What the lanes of a warp do together.
#pragma once

namespace fake_gpu {

constexpr unsigned kWarpThreads = 32;

// It gets each lane's operands, and leaves the results in them.
using WarpStep = void (*)(void* const* operands);

// Returns once all lanes have come with the same step, and it has run.
void step_with_warp(WarpStep step, void* operands);

}  // namespace fake_gpu
