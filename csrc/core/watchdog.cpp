#include "core/watchdog.h"

#include <cstdlib>

namespace trtc {
namespace {

constexpr std::chrono::milliseconds kPollInterval{20};

}  // namespace

Watchdog::Watchdog(int device) {
  for (Launch& launch : launches_) launch.done = make_event();
  thread_ = std::thread(&Watchdog::run, this, device);
}

void Watchdog::stop() noexcept {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  if (thread_.joinable()) thread_.join();
}

void Watchdog::set_timeout(std::chrono::milliseconds timeout) {
  std::lock_guard lock(mutex_);
  timeout_ = timeout;
}

void Watchdog::poll_errors_of(const Communicator& communicator) {
  std::lock_guard lock(communicators_mutex_);
  communicators_.push_back(&communicator);
}

void Watchdog::stop_polling_errors() {
  std::lock_guard lock(communicators_mutex_);
  communicators_.clear();
}

Watchdog::Blocking::Blocking(Watchdog& watchdog, const Activity& activity) : watchdog_(watchdog) {
  std::lock_guard lock(watchdog_.mutex_);
  watchdog_.blocking_ = activity;
  ++watchdog_.blocking_count_;
}

Watchdog::Blocking::~Blocking() {
  std::lock_guard lock(watchdog_.mutex_);
  watchdog_.blocking_.reset();
}

cudaEvent_t Watchdog::track(const Activity& activity, cudaStream_t stream) {
  std::lock_guard lock(mutex_);
  // Launches finish in order, so when the ring is full the newest entry can stand for this one too.
  const uint64_t index = next_ - oldest_ < launches_.size() ? next_ : next_ - 1;
  Launch& launch = launches_[index % launches_.size()];
  TRTC_CHECK(cudaEventRecord, launch.done.get(), stream);
  launch.activity = activity;
  next_ = index + 1;
  return launch.done.get();
}

Watchdog::Clock::duration Watchdog::Patience::waited_for(uint64_t current) {
  const auto now = Clock::now();
  if (subject != current) *this = {current, now};
  return now - since;
}

void Watchdog::run(int device) {
  cudaSetDevice(device);
  // Otherwise a query from this thread would invalidate a capture on another.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  cudaThreadExchangeStreamCaptureMode(&mode);

  std::unique_lock lock(mutex_);
  while (!wake_.wait_for(lock, kPollInterval, [this] { return stopping_; })) {
    retire_finished(lock);
    inspect(lock);
  }
}

void Watchdog::retire_finished(std::unique_lock<std::mutex>& lock) {
  for (const uint64_t end = next_; oldest_ < end; ++oldest_) {
    cudaEvent_t done = launches_[oldest_ % launches_.size()].done.get();
    lock.unlock();
    const cudaError_t status = cudaEventQuery(done);
    lock.lock();
    if (status == cudaErrorNotReady || status == cudaErrorCudartUnloading) return;
    if (status != cudaSuccess) end_process(concat("the device failed: ", cudaGetErrorString(status)));
  }
}

void Watchdog::inspect(std::unique_lock<std::mutex>& lock) {
  const bool host_late = blocking_ && host_patience_.waited_for(blocking_count_) > timeout_;
  const bool device_late = oldest_ < next_ && device_patience_.waited_for(oldest_) > timeout_;
  if (host_late || device_late) {
    end_process(concat("timed out after ", timeout_.count() / 1000.0, " s; a peer has stalled or died"));
  }

  lock.unlock();
  std::string cause;
  {
    std::lock_guard polling(communicators_mutex_);
    for (const Communicator* communicator : communicators_) {
      const ncclResult_t state = communicator->asynchronous_error();
      // The caller of a broken communicator already got an exception.
      if (state == ncclSuccess || state == ncclInProgress || communicator->broken()) continue;
      cause = concat("NCCL reports an error on ", describe(communicator->ranks()), ": ", ncclGetErrorString(state));
    }
  }
  lock.lock();
  if (!cause.empty()) end_process(cause);
}

void Watchdog::end_process(const std::string& cause) const {
  const std::string waiting = oldest_ < next_ ? describe(launches_[oldest_ % launches_.size()].activity)
                              : blocking_     ? describe(*blocking_)
                                              : "a collective in a CUDA graph";
  log_error(concat(waiting, " cannot finish: ", cause, ". Ending the process.").c_str());
  // Exit handlers would wait for the very work that is stuck.
  std::_Exit(kWatchdogExitStatus);
}

}  // namespace trtc
