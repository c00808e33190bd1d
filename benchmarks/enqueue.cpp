// Host time of the plugin's enqueue, with every CUDA and NCCL call reduced to a counter.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "core/windows.h"
#include "fake/control.h"
#include "plugin_fields.h"

using namespace trtc;

namespace {

thread_local long allocations = 0;

struct Path {
  const char* name;
  Kind kind;
  Strategy strategy;
  std::vector<Phase> phases;
  int slot;
  const char* epilogue = "none";
};

constexpr int kSymmetricSlot = 0, kPlainSlot = 1, kFusedSlot = 2;
constexpr int64_t kSlotBytes = 1 << 17;

// False if enqueue failed or allocated.
bool measure(const Path& path) {
  constexpr int kCalls = 20'000, kRounds = 25;
  Collective collective{path.kind, {0}, 0, path.kind == Kind::AllGather ? Reduction::None : Reduction::Sum, 0, {}, {}};
  collective.strategy = path.strategy;
  collective.slot = path.slot;
  collective.staging_bytes = path.slot < 0 ? 0 : kSlotBytes;
  collective.epilogue = Epilogue(path.epilogue);
  std::vector<driver::Context> layers;
  for (Phase phase : path.phases) {
    collective.phase = phase;
    layers.emplace_back(fields_of(collective));
  }
  std::vector<nvinfer1::IPluginV3OneRuntime*> plugins;
  for (const driver::Context& layer : layers) plugins.push_back(&layer.runtime());
  // One token of width 4096. The residual and the weight have that size too.
  alignas(16) static float memory[4096];
  void* const addresses[] = {memory, memory, memory, memory};
  const auto descs = driver::describe(std::vector<driver::Buffer>(4, {0, 0, {1, 1, 4096}}));
  const auto enqueue = [&] {
    int failures = 0;
    for (auto* plugin : plugins)
      failures += plugin->enqueue(descs.data(), descs.data(), addresses, addresses, nullptr, nullptr);
    return failures;
  };
  const auto launches = [] {
    return fake_get("cudaLaunchKernel") + fake_get("ncclAllReduce") + fake_get("ncclAllGather") +
           fake_get("ncclAlltoAll");
  };

  // The fake sets up its counters on first use.
  int failures = enqueue();
  const long calls_before = fake_get("calls"), launches_before = launches(),
             copies_before = fake_get("cudaMemcpyAsync");
  const long allocations_before = allocations;
  double nanoseconds[kRounds];
  for (double& result : nanoseconds) {
    const auto began = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) failures += enqueue();
    result = std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - began).count() / kCalls;
  }
  const long allocated = allocations - allocations_before;
  std::sort(nanoseconds, nanoseconds + kRounds);
  const auto each = [](long total) { return total / (kCalls * kRounds); };
  std::printf("%-36s %4.0f ns, %2ld CUDA and NCCL calls, %ld launches, %ld copies, %ld allocations\n", path.name,
              nanoseconds[kRounds / 2], each(fake_get("calls") - calls_before), each(launches() - launches_before),
              each(fake_get("cudaMemcpyAsync") - copies_before), allocated);
  return failures == 0 && allocated == 0;
}

}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  return std::malloc(bytes);
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t) noexcept { std::free(memory); }

int main() {
  const Ranks alone{0};
  connect(alone, 0, make_unique_id(), std::chrono::minutes(1));
  const ReservationId reservation = new_reservation();
  allocate_slot(reservation, kPlainSlot, kSlotBytes, nullptr);
  reserve_window(reservation, kSymmetricSlot, kSlotBytes, alone, Strategy::Symmetric);
  reserve_window(reservation, kFusedSlot, kSlotBytes, alone, Strategy::Fused);
  begin_call(reservation);
  fake_set("inert", 1);

  const char* llama = "residual, keep, rms_norm 1e-05 round weight";
  const std::vector<Phase> whole{Phase::Whole}, split{Phase::Start, Phase::Wait};
  const Path paths[] = {
      {"direct", Kind::AllReduce, Strategy::Direct, whole, -1},
      {"symmetric", Kind::AllReduce, Strategy::Symmetric, whole, kSymmetricSlot},
      {"fused, with residual and norm", Kind::AllReduce, Strategy::Fused, whole, kFusedSlot, llama},
      {"direct, with residual and norm", Kind::AllReduce, Strategy::Direct, whole, -1, llama},
      {"symmetric, with residual and norm", Kind::AllReduce, Strategy::Symmetric, whole, kSymmetricSlot, llama},
      {"overlapped, both halves", Kind::AllGather, Strategy::Direct, split, kPlainSlot},
      {"copy-engine gather, both halves", Kind::AllGather, Strategy::CopyEngine, split, kSymmetricSlot},
      {"copy-engine scatter, both halves", Kind::ReduceScatter, Strategy::CopyEngine, split, kSymmetricSlot}};
  return std::all_of(std::begin(paths), std::end(paths), measure) ? 0 : 1;
}
