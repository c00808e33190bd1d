// Buffers of our own. TensorRT's may be reused as soon as a layer returns, and cannot be windows.
#pragma once

#include <map>
#include <optional>

#include "core/communicator.h"
#include "core/cuda_handles.h"
#include "core/peer_memory.h"
#include "core/self_test.h"

namespace trtc {

// Each staged tensor starts at a multiple of this. trt_collectives/passes/schedule/staging.py sizes buffers by it.
constexpr size_t kStagingAlignment = 256;

class Slot {
 public:
  // With a communicator, the memory is of the kind that can become one of its windows.
  Slot(size_t bytes, Communicator* window_owner);
  ~Slot();
  Slot(const Slot&) = delete;
  Slot& operator=(const Slot&) = delete;

  // Collective. False where NCCL has no symmetric memory for the group.
  bool register_window();
  // Gives the window over to the fused all-reduce. False where that kernel cannot serve the group.
  bool open_mailboxes(Alarm* alarm);

  char* memory() const { return static_cast<char*>(memory_); }
  size_t bytes() const { return bytes_; }
  bool is_window_of(const Communicator& communicator) const { return is_window_ && window_owner_ == &communicator; }
  Communicator* window_owner() const { return window_owner_; }
  PeerMemory* peer_memory() { return peer_memory_ ? &*peer_memory_ : nullptr; }
  cudaEvent_t done() const { return done_.get(); }

  // The call that has started a collective here and not yet waited for it; 0 for none.
  uint64_t started_in = 0;

 private:
  Event done_ = make_event();
  size_t bytes_;
  Communicator* window_owner_;
  void* memory_ = nullptr;
  ncclWindow_t window_ = nullptr;
  bool is_window_ = false;
  std::optional<PeerMemory> peer_memory_;
};

// The buffers of one model. They are never shared or moved, because a captured CUDA graph may hold their addresses.
struct Reservation {
  std::map<int32_t, Slot> slots;
  bool was_captured = false;
  RuleChoice rule_choice;
  // Where its exchanges travel, and the position there of each rank that they were compiled for.
  Communicator* p2p = nullptr;
  std::map<int32_t, int32_t> p2p_positions;
};

}  // namespace trtc
