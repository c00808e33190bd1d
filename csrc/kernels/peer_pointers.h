// Where this rank sees its peers' parts of an NCCL window. Before NCCL 2.29, only device code can ask.
#pragma once

#include <nccl.h>

namespace trtc {

struct PeerPointerQuery {
  ncclWindow_t window;
  int ranks;
  // One for each rank, in memory that the device can write.
  void** pointers;
};

void find_peer_pointers(const PeerPointerQuery& query, cudaStream_t stream);

}  // namespace trtc
