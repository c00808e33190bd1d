// Runs a kernel's grid. Each multiprocessor is a thread that takes one block at a time, so a grid that needs more
// blocks at once than there are multiprocessors hangs, as on a GPU. A block's threads are fibers of that thread, which
// take turns in random order and change at barriers and polls.
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <numeric>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "fake/device.h"
#include "fake/warp.h"
#include "kernels/platform.cuh"

thread_local uint3 threadIdx, blockIdx, blockDim, gridDim;

namespace fake_gpu {
namespace {

constexpr unsigned kMostThreads = 1024, kMostBlocksInYOrZ = 65535;
constexpr size_t kStackBytes = 64 << 10;

enum class State { Ready, Polling, AtWarpStep, AtBarrier, Finished };

// Where a fiber, or the scheduler, goes on. swapcontext would make a system call at each switch, so contexts only start
// fibers.
struct Resumption {
  void* registers[5];
};

__attribute__((noinline, no_sanitize("address"))) void resume(Resumption& to) { __builtin_longjmp(to.registers, 1); }

// It goes to `start` if there is one.
__attribute__((noinline, no_sanitize("address"))) void switch_to(Resumption& from, Resumption& to,
                                                                 ucontext_t* start = nullptr) {
  if (__builtin_setjmp(from.registers)) return;
  if (start) setcontext(start);
  resume(to);
}

struct Fiber {
  Resumption resumption;
  bool has_started = false;
  State state = State::Ready;
  WarpStep step = nullptr;
  void* operands = nullptr;
};

// Mapping stacks costs more than most kernels do, so they are handed on from launch to launch.
class Stacks {
 public:
  Stacks() {
    std::lock_guard lock(mutex_);
    if (spare_.empty()) {
      spare_.push_back(mmap(nullptr, kMostThreads * kStackBytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    }
    memory_ = spare_.back();
    spare_.pop_back();
    if (memory_ == MAP_FAILED) violation("no memory for a block's stacks");
  }
  ~Stacks() {
    std::lock_guard lock(mutex_);
    spare_.push_back(memory_);
  }
  stack_t of(unsigned thread) const { return {static_cast<char*>(memory_) + thread * kStackBytes, 0, kStackBytes}; }

 private:
  static inline std::mutex mutex_;
  static inline auto& spare_ = *new std::vector<void*>;
  void* memory_;
};

class Multiprocessor {
 public:
  static inline thread_local Multiprocessor* current = nullptr;

  Multiprocessor(const Task& on_thread, unsigned threads, long late_reader_us)
      : reads_from(late_reader_us ? trtc::nanoseconds() + 1000 * late_reader_us : 0),
        on_thread_(on_thread),
        fibers_(threads),
        warps_(trtc::divide_up(threads, kWarpThreads)),
        lanes_(kWarpThreads) {
    std::iota(warps_.begin(), warps_.end(), 0);
    std::iota(lanes_.begin(), lanes_.end(), 0);
    getcontext(&start_);
    current = this;
  }

  void run_block() {
    for (Fiber& fiber : fibers_) fiber.state = State::Ready;
    while (count(State::Finished) < fibers_.size()) {
      const bool only_polled = take_turns();
      if (!pass_barrier() && count(State::Ready) + count(State::Polling) == 0) {
        if (count(State::Finished) < fibers_.size()) violation("only some threads reached a barrier or a warp's step");
      }
      if (only_polled || (jitter_ && random_() % 4 == 0)) {
        std::this_thread::sleep_for(std::chrono::microseconds(50 + (jitter_ ? random_() % 400 : 0)));
      }
    }
  }

  Fiber& running() { return fibers_[threadIdx.x]; }
  void suspend(State state) {
    running().state = state;
    switch_to(running().resumption, scheduler_);
  }
  void step_with_warp(WarpStep step, void* operands) {
    running().step = step;
    running().operands = operands;
    suspend(State::AtWarpStep);
  }
  bool by_chance(unsigned one_in) { return jitter_ && random_() % one_in == 0; }

  const int64_t reads_from;

 private:
  // A fiber serves one block after another, and is dropped with nothing on its stack but this.
  __attribute__((no_sanitize("address"))) static void serve_blocks() {
    while (true) {
      current->on_thread_();
      current->running().state = State::Finished;
      switch_to(current->running().resumption, current->scheduler_);
    }
  }

  void run(Fiber& fiber) {
    if (std::exchange(fiber.has_started, true)) return switch_to(scheduler_, fiber.resumption);
    start_.uc_stack = stacks_.of(threadIdx.x);
    makecontext(&start_, serve_blocks, 0);
    switch_to(scheduler_, fiber.resumption, &start_);
  }

  // True if every thread that ran is still polling. A warp goes on through its steps while the others stand still, so
  // that only barriers keep warps together.
  bool take_turns() {
    std::shuffle(warps_.begin(), warps_.end(), random_);
    bool only_polled = true;
    for (unsigned warp : warps_) {
      std::shuffle(lanes_.begin(), lanes_.end(), random_);
      do {
        for (unsigned lane : lanes_) {
          threadIdx = {warp * kWarpThreads + lane, 0, 0};
          if (threadIdx.x >= fibers_.size()) continue;
          Fiber& fiber = running();
          if (fiber.state != State::Ready && fiber.state != State::Polling) continue;
          run(fiber);
          only_polled &= fiber.state == State::Polling;
        }
      } while (take_step(warp * kWarpThreads));
    }
    return only_polled;
  }

  // False unless a whole warp waits at the same step.
  bool take_step(unsigned first_thread) {
    if (first_thread + kWarpThreads > fibers_.size()) return false;
    Fiber* warp = &fibers_[first_thread];
    const auto is_there = [&](const Fiber& lane) { return lane.state == State::AtWarpStep && lane.step == warp->step; };
    if (!std::all_of(warp, warp + kWarpThreads, is_there)) return false;
    void* operands[kWarpThreads];
    for (unsigned lane = 0; lane < kWarpThreads; ++lane) {
      operands[lane] = warp[lane].operands;
      warp[lane].state = State::Ready;
    }
    warp->step(operands);
    return true;
  }

  bool pass_barrier() {
    if (count(State::AtBarrier) < fibers_.size()) return false;
    for (Fiber& fiber : fibers_) fiber.state = State::Ready;
    return true;
  }

  size_t count(State state) const {
    return std::count_if(fibers_.begin(), fibers_.end(), [&](const Fiber& fiber) { return fiber.state == state; });
  }

  static inline std::atomic<unsigned> seeds_{0};

  const Task& on_thread_;
  const bool jitter_ = setting("kernel_jitter");
  std::mt19937 random_{++seeds_};
  Stacks stacks_;
  ucontext_t start_{};
  Resumption scheduler_{};
  std::vector<Fiber> fibers_;
  std::vector<unsigned> warps_, lanes_;
};

void run_grid(const Task& on_thread, dim3 blocks, unsigned threads, long late_reader_us) {
  const size_t total = size_t{blocks.x} * blocks.y * blocks.z;
  std::atomic<size_t> started{0};
  const auto work = [&] {
    gridDim = {blocks.x, blocks.y, blocks.z};
    blockDim = {threads, 1, 1};
    Multiprocessor multiprocessor(on_thread, threads, late_reader_us);
    for (size_t block; (block = started++) < total;) {
      blockIdx = {static_cast<unsigned>(block % blocks.x), static_cast<unsigned>(block / blocks.x % blocks.y),
                  static_cast<unsigned>(block / blocks.x / blocks.y)};
      multiprocessor.run_block();
    }
  };
  std::vector<std::thread> others;
  while (others.size() + 1 < std::min<size_t>(total, multiprocessor_count())) others.emplace_back(work);
  work();
  for (std::thread& other : others) other.join();
}

}  // namespace

int multiprocessor_count() { return setting("multiprocessors") ? static_cast<int>(setting("multiprocessors")) : 3; }

void maybe_fall_behind() {
  if (Multiprocessor::current->by_chance(8)) Multiprocessor::current->suspend(State::Ready);
}

void step_with_warp(WarpStep step, void* operands) { Multiprocessor::current->step_with_warp(step, operands); }

int first_word() { return Multiprocessor::current->by_chance(2); }

void wait_until_reading_begins() {
  Multiprocessor& own = *Multiprocessor::current;
  while (own.reads_from && trtc::nanoseconds() < own.reads_from) own.suspend(State::Polling);
}

cudaError_t cudaLaunchKernel(void (*call)(void (*)(), const void*), void (*kernel)(), dim3 blocks, unsigned threads,
                             const void* argument, size_t argument_bytes, cudaStream_t stream) {
  CUDA_ENTER();
  const auto fits = [](unsigned size) { return size > 0 && size <= kMostBlocksInYOrZ; };
  if (blocks.x == 0 || !fits(blocks.y) || !fits(blocks.z) || threads == 0 || threads > kMostThreads)
    return cudaErrorInvalidConfiguration;
  std::vector<std::max_align_t> copy(argument_bytes / sizeof(std::max_align_t) + 1);
  std::memcpy(copy.data(), argument, argument_bytes);
  if (!admit_kernel(stream, copy.data(), argument_bytes)) return cudaSuccess;
  const long late_reader_us = setting("late_reader_us");
  const Task task = [=] { run_grid([&] { call(kernel, copy.data()); }, blocks, threads, late_reader_us); };
  return submit(stream, [task] { return task; });
}

}  // namespace fake_gpu

using fake_gpu::Multiprocessor, fake_gpu::State;

void __syncthreads() { Multiprocessor::current->suspend(State::AtBarrier); }

void trtc::yield_to_others() { Multiprocessor::current->suspend(State::Polling); }

void trtc::trap() { fake_gpu::violation("a kernel trapped"); }
