#include <nccl_device.h>

#include "kernels/peer_pointers.h"
#include "kernels/platform.cuh"

namespace trtc {
namespace {

__global__ void peer_pointers_kernel(const PeerPointerQuery query) {
  for (int peer = 0; peer < query.ranks; ++peer) query.pointers[peer] = ncclGetPeerPointer(query.window, 0, peer);
}

}  // namespace

void find_peer_pointers(const PeerPointerQuery& query, cudaStream_t stream) {
  launch(peer_pointers_kernel, 1, 1, stream, query);
}

}  // namespace trtc
