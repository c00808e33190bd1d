// Keeps all collectives of a device in one order, whatever their group or stream. Two communicators whose kernels can
// overtake each other may deadlock, and two fused all-reduces that overlap would use the same buffer.
#pragma once

#include <optional>

#include "core/cuda_handles.h"
#include "core/watchdog.h"

namespace trtc {

// A stream, and the graph capture that it is part of; 0 for none.
struct Lane {
  cudaStream_t stream = nullptr;
  unsigned long long capture = 0;
};

class Timeline {
 public:
  explicit Timeline(Watchdog& watchdog) : watchdog_(watchdog) {}

  Lane lane_of(cudaStream_t stream);
  // The side stream, made to follow what is on `lane` now.
  Lane fork(const Lane& lane);

  // Around each collective. `done`, if given, is recorded after it.
  void follow_last(const Lane& lane);
  void append(const Lane& lane, const Activity& activity, cudaEvent_t done);
  void await(const Lane& lane, cudaEvent_t done);

  // Comes before each call of NCCL, which has no deadline. In a graph it begins the timing of a replay. If it returns
  // true, no call's end will stop that, and an end mark must follow the collective.
  bool begin_timing_replays(const Lane& lane);

  // See core/call.h.
  void watch_call(cudaStream_t stream, bool has_unseen_collectives);
  void end_call();

  // CUDA graphs that hold collectives and have not been destroyed.
  static int live_graphs();

  // Off in benchmarks, where one graph holds many calls.
  bool times_replays = true;

 private:
  struct Last {
    Lane lane;
    // Follows it. Null before the first collective, and while it is in an open batch with no event of its own.
    cudaEvent_t done = nullptr;
  };
  // The outermost call that has named its stream.
  struct WatchedCall {
    uint64_t number;
    Lane lane;
    bool has_unseen_collectives;
    bool has_begin_mark = false;
  };
  // Records one event behind the collectives since the last such event, for the watchdog and for other streams.
  // That happens when a call ends, or at once for a collective outside any call.
  void close_batch();
  void end_watched_call();
  // A capture cannot wait for work outside it, nor the reverse.
  Last& last_for(const Lane& lane) { return lane.capture ? last_captured_ : last_eager_; }

  Watchdog& watchdog_;
  Stream side_ = make_urgent_stream();
  Event crossing_ = make_event();
  Event after_captured_ = make_event();
  Last last_eager_, last_captured_;
  unsigned long long counted_capture_ = 0;
  std::optional<WatchedCall> watched_;
  // A collective that we do not launch may block the host at any point of its call.
  std::optional<Watchdog::Blocking> whole_call_;
};

}  // namespace trtc
