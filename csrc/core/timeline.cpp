#include "core/timeline.h"

#include <atomic>
#include <utility>

#include "core/call.h"

namespace trtc {
namespace {

constexpr Activity kUnseen{"a collective in a TensorRT engine"};

std::atomic<int> graph_count{0};

void count_while_alive(cudaGraph_t graph) {
  const cudaHostFn_t forget = [](void* count) { --*static_cast<std::atomic<int>*>(count); };
  cudaUserObject_t object = nullptr;
  TRTC_CHECK(cudaUserObjectCreate, &object, &graph_count, forget, 1, cudaUserObjectNoDestructorSync);
  ++graph_count;
  const cudaError_t status = cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove);
  if (status != cudaSuccess) cudaUserObjectRelease(object, 1);
  check(status, "cudaGraphRetainUserObject");
}

}  // namespace

int Timeline::live_graphs() { return graph_count; }

Lane Timeline::lane_of(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  unsigned long long capture = 0;
  cudaGraph_t graph = nullptr;
  TRTC_CHECK(cudaStreamGetCaptureInfo, stream, &status, &capture, &graph);
  if (status == cudaStreamCaptureStatusInvalidated) fail("the stream's graph capture has been invalidated");
  const Lane lane{stream, status == cudaStreamCaptureStatusActive ? capture + 1 : 0};
  if (lane.capture && lane.capture != counted_capture_) {
    count_while_alive(graph);
    counted_capture_ = lane.capture;
  }
  return lane;
}

Lane Timeline::fork(const Lane& lane) {
  TRTC_CHECK(cudaEventRecord, crossing_.get(), lane.stream);
  TRTC_CHECK(cudaStreamWaitEvent, side_.get(), crossing_.get(), 0);
  // The fork already follows whatever ran on that stream.
  if (Last& last = last_for(lane); last.lane.stream == lane.stream) last.lane.stream = side_.get();
  return {side_.get(), lane.capture};
}

void Timeline::follow_last(const Lane& lane) {
  const Last& last = last_for(lane);
  if (last.lane.capture != lane.capture || last.lane.stream == lane.stream) return;
  if (!last.done) close_batch();
  if (last.done) TRTC_CHECK(cudaStreamWaitEvent, lane.stream, last.done, 0);
}

void Timeline::append(const Lane& lane, const Activity& activity, cudaEvent_t done) {
  // In a graph an event is no node, so it costs nothing at replay unless another stream waits for it.
  if (lane.capture && !done) done = after_captured_.get();
  if (done) TRTC_CHECK(cudaEventRecord, done, lane.stream);
  last_for(lane) = {lane, done};
  if (lane.capture) return;
  watchdog_.add_to_batch(activity, lane.stream);
  if (current_call() == 0) close_batch();
}

bool Timeline::begin_timing_replays(const Lane& lane) {
  if (!lane.capture || !times_replays) return false;
  // An engine captures a graph of its own, and will replay it only inside such a call.
  if (watched_ && watched_->has_unseen_collectives && !watched_->lane.capture) return false;
  const bool ends_with_call = watched_ && watched_->lane.capture == lane.capture;
  if (!ends_with_call || !std::exchange(watched_->has_begin_mark, true)) watchdog_.put_mark(Mark::Begin, lane.stream);
  return !ends_with_call;
}

void Timeline::watch_call(cudaStream_t stream, bool has_unseen_collectives) {
  if (watched_) return;
  const Lane lane = lane_of(stream);
  watched_ = WatchedCall{current_call(), lane, has_unseen_collectives};
  if (!has_unseen_collectives) return;
  whole_call_.emplace(watchdog_, kUnseen);
  follow_last(lane);
  begin_timing_replays(lane);
}

void Timeline::end_call() {
  if (watched_ && watched_->number == current_call()) end_watched_call();
  close_batch();
}

void Timeline::end_watched_call() {
  const WatchedCall call = *std::exchange(watched_, std::nullopt);
  whole_call_.reset();
  if (call.has_begin_mark) {
    if (lane_of(call.lane.stream).capture != call.lane.capture) fail("a call that began in a capture must end in it");
    watchdog_.put_mark(Mark::End, call.lane.stream);
  }
  if (call.has_unseen_collectives) {
    follow_last(call.lane);
    append(call.lane, kUnseen, nullptr);
  }
}

void Timeline::close_batch() {
  if (cudaEvent_t done = watchdog_.close_batch()) last_eager_.done = done;
}

void Timeline::await(const Lane& lane, cudaEvent_t done) { TRTC_CHECK(cudaStreamWaitEvent, lane.stream, done, 0); }

}  // namespace trtc
