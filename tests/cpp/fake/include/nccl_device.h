// Stands in front of NCCL's header of this name, whose functions only nvcc sees.
#pragma once

#include <nccl.h>

void* ncclGetPeerPointer(ncclWindow_t window, size_t offset, int peer);
