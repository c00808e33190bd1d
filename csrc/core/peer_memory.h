// Turns a window into the mailboxes of the fused all-reduce.
#pragma once

#include "core/communicator.h"
#include "core/cuda_handles.h"
#include "kernels/all_reduce.h"

namespace trtc {

class PeerMemory {
 public:
  // Whether the kernel can serve the group, given a window.
  static bool can_serve(const Communicator& communicator);

  // Empties this rank's mailbox and waits for that. No rank may launch until all have done so.
  PeerMemory(const Communicator& communicator, ncclWindow_t window, size_t bytes, Alarm* alarm);

  const Mailboxes& mailboxes() const { return mailboxes_; }

 private:
  DeviceMemory<uint32_t> parity_ = make_device_memory<uint32_t>(1);
  Mailboxes mailboxes_;
};

}  // namespace trtc
