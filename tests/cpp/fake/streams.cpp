// Streams, events and graph capture. Only one thread at a time may submit work, as in the core.
#include <condition_variable>
#include <deque>
#include <future>
#include <map>
#include <mutex>
#include <set>
#include <thread>
#include <vector>

#include "fake/clock.h"
#include "fake/device.h"

using namespace fake_gpu;

namespace {

using Fence = std::shared_future<void>;
// How many captured tasks of each stream something follows.
using Progress = std::map<cudaStream_t, int>;

std::recursive_mutex state;
auto& streams = *new std::set<cudaStream_t>;
auto& captures = *new std::set<cudaGraph_t>;
unsigned long long captures_begun = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

}  // namespace

struct CUstream_st {
  explicit CUstream_st(const char* delay_setting) : delay_(counter(delay_setting)), thread_([this] { work(); }) {
    std::lock_guard lock(state);
    streams.insert(this);
  }
  ~CUstream_st() {
    push(nullptr);
    thread_.join();
    std::lock_guard lock(state);
    streams.erase(this);
  }

  void run(Task task) {
    push([this, task] {
      std::this_thread::sleep_for(std::chrono::microseconds(delay_.value));
      task();
    });
  }
  Fence signal() {
    auto reached = std::make_shared<std::promise<void>>();
    Fence fence = reached->get_future().share();
    push([reached] { reached->set_value(); });
    return fence;
  }
  void await(Fence fence) {
    push([fence] { fence.wait(); });
  }

  bool is_idle() const { return unfinished_ == 0; }

  // See fake/clock.h.
  double nanoseconds = 0;
  bool is_being_timed = false;

  cudaGraph_t capture = nullptr;
  // A launched graph keeps its user objects until the launch is synchronized (CUDA's guide, under user objects).
  std::set<std::shared_ptr<void>> held_by_launches;

 private:
  void push(Task task) {
    std::lock_guard lock(mutex_);
    ++unfinished_;
    tasks_.push_back(std::move(task));
    wake_.notify_one();
  }
  void work() {
    while (true) {
      std::unique_lock lock(mutex_);
      wake_.wait(lock, [this] { return !tasks_.empty(); });
      const Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      if (!task) return;
      task();
      --unfinished_;
    }
  }

  Counter& delay_;
  std::atomic<int> unfinished_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Task> tasks_;
  std::thread thread_;
};

struct CUevent_st {
  explicit CUevent_st(bool has_timing) : has_timing(has_timing) { counter("timing_events").value += has_timing; }
  ~CUevent_st() { counter("timing_events").value -= has_timing; }

  Live live;
  Fence fence;
  const bool has_timing;
  double nanoseconds = 0;
  // If it was last recorded in a capture: which one, its step there, and what it follows.
  unsigned long long capture = 0;
  size_t step = 0;
  Progress progress;
};

struct CUuserObject_st {
  void* data;
  cudaHostFn_t destroy;
};

struct CUgraph_st {
  // A task, the wait for an earlier step, or else a recorded event.
  struct Step {
    cudaStream_t stream;
    std::function<Task()> prepare;
    int awaits = -1;
  };
  Live live;
  unsigned long long id = ++captures_begun;
  cudaStream_t origin = nullptr;
  bool invalidated = false;
  std::vector<Step> steps;
  std::map<cudaStream_t, Progress> progress;
  std::vector<std::shared_ptr<void>> resources, user_objects;
  // A replay does not use the streams that were captured.
  std::map<cudaStream_t, std::unique_ptr<CUstream_st>> branches;
};

namespace {

cudaStream_t resolve(cudaStream_t stream) {
  static const cudaStream_t default_stream = new CUstream_st("main_delay_us");
  return stream ? stream : default_stream;
}

cudaError_t invalidate(cudaGraph_t graph, cudaError_t error) {
  graph->invalidated = true;
  return error;
}

}  // namespace

bool fake_gpu::allowed_during_capture() {
  std::lock_guard lock(state);
  if (capture_mode == cudaStreamCaptureModeRelaxed) return true;
  for (cudaGraph_t graph : captures) graph->invalidated = true;
  return captures.empty();
}

cudaError_t fake_gpu::submit(cudaStream_t stream, std::function<Task()> prepare, std::shared_ptr<void> resource) {
  std::lock_guard lock(state);
  stream = resolve(stream);
  if (cudaGraph_t graph = stream->capture) {
    graph->steps.push_back({stream, std::move(prepare)});
    graph->resources.push_back(std::move(resource));
    ++graph->progress[stream][stream];
  } else {
    stream->run(prepare());
  }
  return cudaSuccess;
}

bool fake_gpu::pass_time(cudaStream_t stream, double nanoseconds) {
  std::lock_guard lock(state);
  resolve(stream)->nanoseconds += nanoseconds;
  return !resolve(stream)->is_being_timed || setting("runs_timed_work");
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  CUDA_ENTER();
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  CUDA_ENTER();
  ++counter("live_objects").value;
  *stream = new CUstream_st(priority < 0 ? "side_delay_us" : "main_delay_us");
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  --counter("live_objects").value;
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  CUDA_ENTER();
  if (!allowed_during_capture()) return cudaErrorStreamCaptureUnsupported;
  resolve(stream)->signal().wait();
  std::lock_guard lock(state);
  resolve(stream)->held_by_launches.clear();
  resolve(stream)->is_being_timed = false;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  CUDA_ENTER();
  if (!allowed_during_capture()) return cudaErrorStreamCaptureUnsupported;
  std::vector<Fence> fences;
  {
    std::lock_guard lock(state);
    for (cudaStream_t stream : streams) fences.push_back(stream->signal());
  }
  for (const Fence& fence : fences) fence.wait();
  std::lock_guard lock(state);
  for (cudaStream_t stream : streams) stream->held_by_launches.clear();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  CUDA_ENTER();
  *event = new CUevent_st(!(flags & cudaEventDisableTiming));
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  CUDA_ENTER();
  std::lock_guard lock(state);
  stream = resolve(stream);
  if (cudaGraph_t graph = stream->capture) {
    event->capture = graph->id;
    event->step = graph->steps.size();
    event->progress = graph->progress[stream];
    graph->steps.push_back({stream, nullptr});
  } else {
    event->capture = 0;
    event->fence = stream->signal();
    event->nanoseconds = stream->nanoseconds;
    stream->is_being_timed |= event->has_timing;
  }
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  CUDA_ENTER();
  for (cudaEvent_t event : {start, end}) {
    if (!event->has_timing || !event->fence.valid()) return cudaErrorInvalidResourceHandle;
    if (const cudaError_t status = cudaEventQuery(event)) return status;
  }
  *milliseconds = static_cast<float>((end->nanoseconds - start->nanoseconds) / 1e6);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  CUDA_ENTER();
  std::lock_guard lock(state);
  stream = resolve(stream);
  if (!event->capture) {
    if (stream->capture) return invalidate(stream->capture, cudaErrorStreamCaptureIsolation);
    if (event->fence.valid()) stream->await(event->fence);
    return cudaSuccess;
  }
  for (cudaGraph_t graph : captures) {
    if (graph->id != event->capture) continue;
    if (stream->capture && stream->capture != graph) return invalidate(graph, cudaErrorStreamCaptureMerge);
    stream->capture = graph;
    graph->steps.push_back({stream, nullptr, static_cast<int>(event->step)});
    Progress& progress = graph->progress[stream];
    for (const auto& [other, tasks] : event->progress) progress[other] = std::max(progress[other], tasks);
    return cudaSuccess;
  }
  return cudaErrorCapturedEvent;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  if (!allowed_during_capture()) return cudaErrorStreamCaptureUnsupported;
  std::lock_guard lock(state);
  if (event->capture) return cudaErrorCapturedEvent;
  const bool pending =
      event->fence.valid() && event->fence.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  return pending ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  std::lock_guard lock(state);
  auto* graph = new CUgraph_st;
  graph->origin = resolve(stream);
  graph->origin->capture = graph;
  graph->progress[graph->origin];
  captures.insert(graph);
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  CUDA_ENTER();
  std::lock_guard lock(state);
  *graph = resolve(stream)->capture;
  *status = !*graph                 ? cudaStreamCaptureStatusNone
            : (*graph)->invalidated ? cudaStreamCaptureStatusInvalidated
                                    : cudaStreamCaptureStatusActive;
  if (*graph) *id = (*graph)->id;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  std::lock_guard lock(state);
  *status = resolve(stream)->capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  std::lock_guard lock(state);
  if (cudaGraph_t graph = resolve(stream)->capture) return invalidate(graph, cudaErrorStreamCaptureUnsupported);
  return resolve(stream)->is_idle() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* result) {
  std::lock_guard lock(state);
  std::unique_ptr<CUgraph_st> graph(resolve(stream)->capture);
  captures.erase(graph.get());
  cudaError_t status = graph->invalidated ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
  for (auto& [member, progress] : graph->progress) {
    member->capture = nullptr;
    if (graph->progress[graph->origin][member] < progress[member]) status = cudaErrorStreamCaptureUnjoined;
  }
  *result = status == cudaSuccess ? graph.release() : nullptr;
  return status;
}

// An executable graph is the graph itself.
cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = reinterpret_cast<cudaGraphExec_t>(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return cudaSuccess; }

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  std::lock_guard lock(state);
  auto* graph = reinterpret_cast<cudaGraph_t>(executable);
  resolve(stream)->held_by_launches.insert(graph->user_objects.begin(), graph->user_objects.end());
  std::map<int, Fence> fences;
  for (size_t index = 0; index < graph->steps.size(); ++index) {
    const CUgraph_st::Step& step = graph->steps[index];
    cudaStream_t target = resolve(stream);
    if (step.stream != graph->origin) {
      auto& branch = graph->branches[step.stream];
      if (!branch) branch = std::make_unique<CUstream_st>("side_delay_us");
      target = branch.get();
    }
    if (step.prepare) {
      target->run(step.prepare());
    } else if (step.awaits >= 0) {
      target->await(fences.at(step.awaits));
    } else {
      fences[static_cast<int>(index)] = target->signal();
    }
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destroy, unsigned, unsigned) {
  CUDA_ENTER();
  *object = new CUuserObject_st{data, destroy};
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned) {
  object->destroy(object->data);
  delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned, unsigned) {
  CUDA_ENTER();
  graph->user_objects.emplace_back(object, [](cudaUserObject_t held) { cudaUserObjectRelease(held, 1); });
  return cudaSuccess;
}
