#include "core/watchdog.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

namespace trtc {
namespace {

constexpr std::chrono::milliseconds kPollInterval{20};
// A kernel that has a deadline of its own gets to speak first, since it knows which collective and which peer.
constexpr std::chrono::milliseconds kTimeForAlarm{250};

constexpr Activity kInGraph{"a collective in a CUDA graph"};

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  return cudaStreamIsCapturing(stream, &status) != cudaSuccess || status != cudaStreamCaptureStatusNone;
}

std::string timed_out(std::chrono::milliseconds timeout) {
  return concat("timed out after ", timeout.count() / 1000.0, " s");
}

}  // namespace

Watchdog::Watchdog(int device) {
  for (Launch& launch : launches_) launch.done = make_event();
  set_timeout(timeout_);
  preload_mark();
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
  // Kernels count in signed nanoseconds, which reach 292 years.
  const auto limit = std::min<std::chrono::milliseconds>(timeout, std::chrono::hours(24 * 365 * 100));
  __atomic_store_n(&alarm_[0].timeout_nanoseconds, std::chrono::nanoseconds(limit).count(), __ATOMIC_RELAXED);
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
  outer_ = std::exchange(watchdog_.blocking_, activity);
  ++watchdog_.blocking_count_;
}

Watchdog::Blocking::~Blocking() {
  std::lock_guard lock(watchdog_.mutex_);
  watchdog_.blocking_ = outer_;
}

void Watchdog::add_to_batch(const Activity& activity, cudaStream_t stream) {
  std::lock_guard lock(mutex_);
  open_ = {open_.count > 0 ? open_.first : activity, activity, open_.count + 1, stream};
  ++added_;
}

cudaEvent_t Watchdog::close_batch() {
  std::unique_lock lock(mutex_);
  if (open_.count == 0) return nullptr;
  // Batches finish in order, so when the ring is full the newest entry can stand for this one too.
  const uint64_t index = next_ - oldest_ < launches_.size() ? next_ : next_ - 1;
  Launch& launch = launches_[index % launches_.size()];
  // Behind a stuck collective the driver's queue fills, and then this blocks.
  lock.unlock();
  // A capture that has begun since would swallow the event. The batch then goes unwatched.
  const bool can_record = !is_capturing(open_.stream);
  const cudaError_t status = can_record ? cudaEventRecord(launch.done.get(), open_.stream) : cudaSuccess;
  lock.lock();
  const Batch batch = std::exchange(open_, {});
  check(status, "cudaEventRecord");
  if (!can_record) return nullptr;
  launch.batch = batch;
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
    check_alarm();
    retire_finished(lock);
    check_times(lock);
    check_communicators(lock);
  }
}

void Watchdog::retire_finished(std::unique_lock<std::mutex>& lock) {
  for (const uint64_t end = next_; oldest_ < end; ++oldest_) {
    cudaEvent_t done = launches_[oldest_ % launches_.size()].done.get();
    lock.unlock();
    const cudaError_t status = cudaEventQuery(done);
    lock.lock();
    if (status == cudaErrorNotReady || status == cudaErrorCudartUnloading) return;
    if (status != cudaSuccess) end_process(oldest_batch(), concat("the device failed: ", cudaGetErrorString(status)));
  }
}

void Watchdog::check_alarm() {
  const uint64_t report = __atomic_load_n(&alarm_[0].report, __ATOMIC_RELAXED);
  Stall stall;
  std::memcpy(&stall, &report, sizeof stall);
  if (!stall.has_happened) return;
  std::lock_guard polling(communicators_mutex_);
  for (const Communicator* group : communicators_) {
    if (group->number() != stall.group) continue;
    const Activity stuck{name_of(Kind::AllReduce), &group->ranks(), stall.serial};
    end_process({stuck, stuck, 1}, concat(timed_out(timeout_), " waiting for rank ", group->ranks()[stall.missing],
                                          "; a peer has stalled or died"));
  }
}

void Watchdog::check_times(std::unique_lock<std::mutex>& lock) {
  const auto cause = [this] {
    return timed_out(timeout_) + "; a peer has stalled or died, or one call takes that long";
  };
  const uint64_t replay = __atomic_load_n(&replay_[0], __ATOMIC_RELAXED);
  if (replay_patience_.waited_for(replay) > timeout_ + kTimeForAlarm && replay != 0) {
    end_process({kInGraph, kInGraph, 1}, cause());
  }
  const bool closed_is_late = oldest_ < next_ && device_patience_.waited_for(oldest_) > timeout_ + kTimeForAlarm;
  if (closed_is_late || is_open_batch_stuck(lock)) end_process(oldest_batch(), cause());
  if (blocking_ && host_patience_.waited_for(blocking_count_) > timeout_ + kTimeForAlarm) {
    end_process(oldest_ < next_ ? oldest_batch() : Batch{*blocking_, *blocking_, 1}, cause());
  }
}

// A call may wait for the device before it ends, and then its batch never gets an event.
bool Watchdog::is_open_batch_stuck(std::unique_lock<std::mutex>& lock) {
  const uint64_t added = added_;
  if (open_.count == 0 || seen_finished_ == added) return false;
  // Not sooner, since a query could collide with the start of a capture. From then on, one idle moment clears the
  // batch.
  const Clock::duration waited = open_patience_.waited_for(added);
  if (waited < timeout_ / 2) return false;
  cudaStream_t stream = open_.stream;
  lock.unlock();
  // A query would invalidate a capture that has begun since, and a host that can begin one is not stuck.
  const bool is_busy = !is_capturing(stream) && cudaStreamQuery(stream) == cudaErrorNotReady;
  lock.lock();
  if (!is_busy) seen_finished_ = added;
  return is_busy && waited > timeout_ + kTimeForAlarm && added_ == added && open_.count > 0;
}

void Watchdog::check_communicators(std::unique_lock<std::mutex>& lock) {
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
  if (!cause.empty()) end_process(oldest_batch(), cause);
}

Watchdog::Batch Watchdog::oldest_batch() const {
  if (oldest_ < next_) return launches_[oldest_ % launches_.size()].batch;
  if (open_.count > 0) return open_;
  const Activity waiting = blocking_.value_or(kInGraph);
  return {waiting, waiting, 1};
}

void Watchdog::end_process(const Batch& batch, const std::string& cause) {
  const std::string later = batch.count > 1 ? ", or a later collective of its call up to " + describe(batch.last) : "";
  log_error(concat(describe(batch.first), " cannot finish", later, ": ", cause, ". Ending the process.").c_str());
  // Exit handlers would wait for the very work that is stuck.
  std::_Exit(kWatchdogExitStatus);
}

}  // namespace trtc
