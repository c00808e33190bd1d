// What only the double can provoke.
#include <thread>

#include "double/control.h"
#include "harness.h"

using namespace harness;

namespace {

Collective sum_on(const Ranks& ranks) { return collective_on(ranks, Kind::AllReduce, Reduction::Sum); }

Collective half_of(Collective collective, Phase phase, int slot = 0) {
  collective.phase = phase, collective.slot = slot, collective.staging_bytes = 4096;
  return collective;
}

ReservationId reserve(int slots) {
  const ReservationId reservation = new_reservation();
  for (int slot = 0; slot < slots; ++slot) allocate_slot(reservation, slot, 4096, nullptr);
  return reservation;
}

}  // namespace

TEST(double_in_progress_is_awaited) {
  double_set("in_progress_polls", 3);
  connect_group(world());
  const Tensor input(DType::Int32, std::vector<double>(world_size(), 1)), output(DType::Int32, world_size());
  launch(sum_on(world()), input, output, world_size());
  EXPECT(output.read()[0] == world_size(), "");
  launch(collective_on(world(), Kind::AllToAll), input, output, world_size());
  EXPECT(output.read()[0] == 1, "");
  double_set("in_progress_polls", 0);
}

TEST(double_whole_call_follows_a_started_one_of_another_group) {
  const Ranks all = world(), reversed(all.rbegin(), all.rend());
  connect_group(all);
  connect_group(reversed);
  Tensor input(DType::Int32, {1.0});
  const Tensor first(DType::Int32, 1), second(DType::Int32, 1);
  double_set("side_delay_us", 20'000);
  begin_call(reserve(1));
  launch(half_of(sum_on(all), Phase::Start), input, first, 1);
  input.write({2.0});
  launch(sum_on(reversed), input, second, 1);
  launch(half_of(sum_on(all), Phase::Wait), input, first, 1);
  end_call();
  double_set("side_delay_us", 0);
  EXPECT(first.read()[0] == world_size() && second.read()[0] == 2 * world_size(), "");
}

TEST(double_counts_have_64_bits) {
  const Collective gather = collective_on(world(), Kind::AllGather);
  const Operand huge{nullptr, nullptr, DType::Float32, int64_t{1} << 20, int64_t{1} << 20};
  EXPECT(gather.output_bytes(huge) == (size_t{1} << 42) * world_size(), "");
}

// Each call fails in turn, in each position. Under capture too, where no graph may come of it.
TEST(double_any_failed_call_is_an_error) {
  const Ranks alone{rank()};
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  for (const bool capturing : {false, true}) {
    for (const char* function :
         {"cudaGetDevice", "cudaStreamGetCaptureInfo", "cudaMemcpyAsync", "cudaEventRecord", "cudaStreamWaitEvent",
          "ncclAllReduce", "ncclGroupStart", "ncclSend", "ncclRecv", "ncclGroupEnd"}) {
      for (long skip = 0;; ++skip) {
        connect(alone, 0, make_unique_id(), std::chrono::seconds(60));
        begin_call(reserve(2));
        if (capturing) cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal);
        const long before = double_get(function);
        double_fail(function, skip);
        bool raised = false;
        try {
          const Collective sum = sum_on(alone), exchange = collective_on(alone, Kind::AllToAll);
          for (const Collective& step : {half_of(sum, Phase::Start), half_of(exchange, Phase::Start, 1), sum,
                                         half_of(sum, Phase::Wait), half_of(exchange, Phase::Wait, 1)}) {
            launch(step, input, output, 1);
          }
        } catch (const Error& error) {
          raised = std::string(error.what()).find(function) != std::string::npos;
        }
        const bool injected = double_get(function) - before > skip;
        double_fail(function, -1);
        end_call();
        EXPECT(raised == injected && (skip > 0 || injected), function, " after ", skip);
        if (cudaGraph_t graph = nullptr; capturing) {
          EXPECT((cudaStreamEndCapture(nullptr, &graph) != cudaSuccess) == injected, function, " after ", skip);
          cudaGraphDestroy(graph);
        }
        disconnect();
        if (!injected) break;
      }
    }
  }
}

TEST(double_watchdog_leaves_a_capture_alone) {
  connect_group(world());
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  // This keeps an event pending, which the watchdog queries during the capture.
  double_set("main_delay_us", 100'000);
  launch(sum_on(world()), input, output, 1);
  cudaGraph_t graph = nullptr;
  cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal);
  launch(sum_on(world()), input, output, 1);
  std::this_thread::sleep_for(std::chrono::milliseconds(80));
  double_set("main_delay_us", 0);
  EXPECT(cudaStreamEndCapture(nullptr, &graph) == cudaSuccess, "");
  cudaGraphDestroy(graph);
}

TEST(double_connections_do_not_leak) {
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  const Ranks all = world();
  const long before = double_get("live_objects");
  for (int round = 0; round < 100; ++round) {
    connect_group(all);
    const ReservationId reservation = reserve(1);
    allocate_slot(reservation, 1, 4096, &all);
    EXPECT(register_window(reservation, 1), "");
    const long connected = double_get("live_objects");
    launch(sum_on(all), input, output, 1);
    EXPECT(double_get("live_objects") == connected && output.read()[0] == world_size(), "");
    disconnect();
  }
  EXPECT(double_get("live_objects") == before, "");
}

// It has a prefix of its own because it is slow, and the number of ranks does not bear on it.
TEST(endurance_launches_do_not_leak) {
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  connect_group(world());
  const long connected = double_get("live_objects");
  for (int call = 0; call < 10'000; ++call) launch(sum_on(world()), input, output, 1);
  EXPECT(double_get("live_objects") == connected && output.read()[0] == world_size(), "");
}

// These must end the process: they show that the double is strict.
TEST(violation_of_count) {
  connect_group(world());
  const Tensor input(DType::Float32, 1 + rank()), output(DType::Float32, 1 + rank());
  launch(sum_on(world()), input, output, 1);
  synchronize();
}

TEST(violation_of_kind) {
  connect_group(world());
  const Tensor input(DType::UInt8, 1), output(DType::UInt8, world_size());
  launch(rank() == 0 ? sum_on(world()) : collective_on(world(), Kind::AllGather), input, output, 1);
  synchronize();
}

TEST(violation_of_bounds) {
  connect_group(world());
  const Tensor input(DType::Float32, 1000), output(DType::Float32, 1000);
  launch(collective_on(world(), Kind::AllGather), input, output, 1);
}
