// The ranks of a group as streams of this process, on one device. It needs no NCCL.
#pragma once

#include <vector>

#include "core/cuda_handles.h"
#include "kernels/all_reduce.h"

namespace harness {

class SharedDevice {
 public:
  SharedDevice(int ranks, size_t mailbox_bytes);

  int ranks() const { return static_cast<int>(views_.size()); }
  cudaStream_t stream(int rank) const { return streams_[rank].get(); }
  trtc::Mailboxes& mailboxes(int rank) { return views_[rank]; }

  void set_timeout(double seconds);
  // Takes the kernels' report, if there is one.
  std::optional<trtc::Stall> take_stall();
  // Waits for all ranks. Ends the process if a kernel's deadline passes, since it would never return.
  void finish();
  bool are_mailboxes_empty() const;

 private:
  size_t mailbox_bytes_;
  trtc::MappedMemory<trtc::Alarm> alarm_ = trtc::make_mapped_memory<trtc::Alarm>(1);
  std::vector<trtc::DeviceMemory<trtc::Packet>> memory_;
  trtc::DeviceMemory<uint32_t> parities_;
  std::vector<trtc::Mailboxes> views_;
  std::vector<trtc::Stream> streams_;
};

}  // namespace harness
