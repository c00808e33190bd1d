// Ends the process when a collective cannot finish. NCCL has no time-out, and aborting a
// communicator would release the waiting kernels and hand the caller unwritten outputs.
#pragma once

#include <array>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "core/communicator.h"
#include "core/cuda_handles.h"
#include "kernels/alarm.h"
#include "kernels/mark.h"

namespace trtc {

constexpr int kWatchdogExitStatus = 70;

class Watchdog {
 public:
  using Clock = std::chrono::steady_clock;

  explicit Watchdog(int device);
  ~Watchdog() { stop(); }
  void stop() noexcept;

  void set_timeout(std::chrono::milliseconds timeout);
  void poll_errors_of(const Communicator& communicator);
  void stop_polling_errors();

  // Where kernels read the time-out and report a stall. They name a group by its Communicator::number().
  Alarm* alarm() const { return alarm_.get(); }

  // Times the host while it lives: NCCL connects lazily, so any call can block on a peer. These nest.
  class Blocking {
   public:
    Blocking(Watchdog& watchdog, const Activity& activity);
    ~Blocking();

   private:
    Watchdog& watchdog_;
    std::optional<Activity> outer_;
  };

  // Times the work that was just put on `stream`, which is not capturing and follows the batch's earlier work.
  void add_to_batch(const Activity& activity, cudaStream_t stream);
  // Returns an event that follows the batch, valid until the next one is closed; null if the batch is empty.
  cudaEvent_t close_batch();

  // For a stream that is capturing. Each replay is timed from a begin to the next end.
  void put_mark(Mark which, cudaStream_t stream) { mark(which, replay_.get(), stream); }

 private:
  // Collectives that finish in order, and share one event.
  struct Batch {
    Activity first, last;
    size_t count = 0;
    cudaStream_t stream = nullptr;
  };
  struct Launch {
    Batch batch;
    Event done;
  };
  // Tells how long one thing has been the thing waited for, with no clock read by the launching thread.
  struct Patience {
    uint64_t subject = ~uint64_t{0};
    Clock::time_point since;
    Clock::duration waited_for(uint64_t current);
  };

  void run(int device);
  void retire_finished(std::unique_lock<std::mutex>& lock);
  void check_alarm();
  void check_times(std::unique_lock<std::mutex>& lock);
  bool is_open_batch_stuck(std::unique_lock<std::mutex>& lock);
  void check_communicators(std::unique_lock<std::mutex>& lock);
  // Of the work that has been unfinished the longest.
  Batch oldest_batch() const;
  [[noreturn]] static void end_process(const Batch& batch, const std::string& cause);

  std::mutex mutex_;
  std::condition_variable wake_;
  bool stopping_ = false;
  std::chrono::milliseconds timeout_{std::chrono::minutes(10)};
  std::optional<Activity> blocking_;
  uint64_t blocking_count_ = 0;
  std::array<Launch, 1024> launches_;
  uint64_t oldest_ = 0, next_ = 0;
  Batch open_;
  // Counts the launches ever added to a batch, and those of them that are known to have finished without an event.
  uint64_t added_ = 0, seen_finished_ = 0;
  Patience host_patience_, device_patience_, open_patience_, replay_patience_;
  const MappedMemory<Alarm> alarm_ = make_mapped_memory<Alarm>(1);
  const MappedMemory<uint64_t> replay_ = make_mapped_memory<uint64_t>(1);

  // A lock of its own, so that timing a launch never waits for a poll.
  std::mutex communicators_mutex_;
  std::vector<const Communicator*> communicators_;
  std::thread thread_;
};

}  // namespace trtc
