// Host time of the plugin's enqueue, with every CUDA and NCCL call reduced to a counter.
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <new>

#include "core/connections.h"
#include "double/control.h"
#include "plugin_fields.h"

using namespace trtc;

namespace {

thread_local long allocations = 0;

struct Path {
  const char* name;
  Kind kind;
  Strategy strategy;
  std::vector<Phase> phases;
};

// False if enqueue failed or allocated.
bool measure(const Path& path) {
  constexpr int kCalls = 20'000, kRounds = 25;
  Collective collective{path.kind, {0}, 0, path.kind == Kind::AllGather ? Reduction::None : Reduction::Sum, 0, {}, {}};
  collective.strategy = path.strategy;
  if (path.strategy != Strategy::Direct || path.phases.size() > 1) {
    collective.slot = path.strategy == Strategy::Direct ? 1 : 0;
    collective.staging_bytes = 1 << 16;
  }
  std::vector<driver::Context> layers;
  for (Phase phase : path.phases) {
    collective.phase = phase;
    layers.emplace_back(fields_of(collective));
  }
  std::vector<nvinfer1::IPluginV3OneRuntime*> plugins;
  for (const driver::Context& layer : layers) plugins.push_back(&layer.runtime());
  alignas(16) static float memory[4096];
  void* const addresses[] = {memory, memory};
  const auto descs = driver::describe({{0, 0, {1, 1, 4096}}, {0, 0, {1}}});

  // The double sets up its counters on first use.
  for (auto* plugin : plugins) plugin->enqueue(descs.data(), descs.data(), addresses, addresses, nullptr, nullptr);
  const long calls_before = double_get("calls"), allocations_before = allocations;
  double nanoseconds[kRounds];
  int failures = 0;
  for (double& result : nanoseconds) {
    const auto began = std::chrono::steady_clock::now();
    for (int call = 0; call < kCalls; ++call) {
      for (auto* plugin : plugins)
        failures += plugin->enqueue(descs.data(), descs.data(), addresses, addresses, nullptr, nullptr);
    }
    result = std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - began).count() / kCalls;
  }
  const long allocated = allocations - allocations_before;
  std::sort(nanoseconds, nanoseconds + kRounds);
  std::printf("%-40s %4.0f ns, %2.0f CUDA and NCCL calls, %ld allocations\n", path.name, nanoseconds[kRounds / 2],
              static_cast<double>(double_get("calls") - calls_before) / kCalls / kRounds, allocated);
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
  allocate_slot(reservation, 0, 1 << 16, &alone);
  allocate_slot(reservation, 1, 1 << 16, nullptr);
  register_window(reservation, 0);
  begin_call(reservation);
  double_set("inert", 1);

  const std::vector<Phase> whole{Phase::Whole}, split{Phase::Start, Phase::Wait};
  const Path paths[] = {{"direct", Kind::AllReduce, Strategy::Direct, whole},
                        {"symmetric", Kind::AllReduce, Strategy::Symmetric, whole},
                        {"overlapped, both halves", Kind::AllGather, Strategy::Direct, split},
                        {"copy-engine gather, both halves", Kind::AllGather, Strategy::CopyEngine, split},
                        {"copy-engine scatter, both halves", Kind::ReduceScatter, Strategy::CopyEngine, split}};
  return std::all_of(std::begin(paths), std::end(paths), measure) ? 0 : 1;
}
