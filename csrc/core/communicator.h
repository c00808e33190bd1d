// The only file that calls NCCL's collectives.
#pragma once

#include <nccl.h>

#include <atomic>
#include <mutex>

#include "core/collective.h"

namespace trtc {

class Communicator {
 public:
  // Collective over `ranks`, on the current device.
  Communicator(const Ranks& ranks, int32_t position, const ncclUniqueId& id);
  ~Communicator() { close(); }
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  const Ranks& ranks() const { return ranks_; }
  int32_t position() const { return position_; }

  // Puts all operands on the stream as one NCCL call.
  void issue(const Collective& collective, const Operand* operands, size_t count, cudaStream_t stream);

  // Collective. Null where NCCL has no symmetric memory for these ranks.
  ncclWindow_t register_window(void* memory, size_t bytes);
  void deregister_window(ncclWindow_t window) noexcept;

  // Any thread may ask. While another is inside NCCL, the answer is "in progress".
  ncclResult_t asynchronous_error() const noexcept;

  // After a launch that stopped half way, the ranks no longer agree on what comes next.
  void mark_broken() { broken_ = true; }
  bool broken() const { return broken_; }

  // Both wait for every CUDA graph that captured this communicator to be destroyed.
  void abort_if_broken() noexcept;
  void close() noexcept;

 private:
  void issue_one(const Collective& collective, const Operand& operand, cudaStream_t stream);
  void exchange(const Collective& collective, const Operand& operand, cudaStream_t stream);
  ncclResult_t poll() const noexcept;
  void settle(ncclResult_t status, const char* call);

  Ranks ranks_;
  int32_t position_;
  ncclComm_t handle_ = nullptr;
  // Polling a non-blocking communicator finishes its pending call, which two threads must not do at once.
  mutable std::mutex inside_nccl_;
  bool grouping_ = false;
  std::atomic<bool> broken_{false};
};

}  // namespace trtc
