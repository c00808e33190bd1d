// What only the fake can provoke.
#include <thread>

#include "fake/control.h"
#include "fused_call.h"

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

// Kernels always run with random pauses in this program.
const bool has_jitter = (fake_set("kernel_jitter", 1), true);

// Calls of the function while `body` runs.
template <typename Body>
long calls_of(const char* function, Body body) {
  const long before = fake_get(function);
  body();
  return fake_get(function) - before;
}

}  // namespace

TEST(fake_in_progress_is_awaited) {
  fake_set("in_progress_polls", 3);
  connect_group(world());
  const Tensor input(DType::Int32, std::vector<double>(world_size(), 1)), output(DType::Int32, world_size());
  launch(sum_on(world()), input, output, world_size());
  EXPECT(output.read()[0] == world_size(), "");
  launch(collective_on(world(), Kind::AllToAll), input, output, world_size());
  EXPECT(output.read()[0] == 1, "");
  EXPECT(FusedCall(world()).check({}) == Route::OneShot, "the window's handle to be awaited");
  fake_set("in_progress_polls", 0);
}

TEST(fake_whole_call_follows_a_started_one_of_another_group) {
  const Ranks all = world(), reversed(all.rbegin(), all.rend());
  connect_group(all);
  connect_group(reversed);
  Tensor input(DType::Int32, {1.0});
  const Tensor first(DType::Int32, 1), second(DType::Int32, 1);
  fake_set("side_delay_us", 20'000);
  begin_call(reserve(1));
  launch(half_of(sum_on(all), Phase::Start), input, first, 1);
  input.write({2.0});
  launch(sum_on(reversed), input, second, 1);
  launch(half_of(sum_on(all), Phase::Wait), input, first, 1);
  end_call();
  fake_set("side_delay_us", 0);
  EXPECT(first.read()[0] == world_size() && second.read()[0] == 2 * world_size(), "");
}

TEST(fake_fused_falls_back_on_all_ranks_together) {
  const bool is_last = rank() == world_size() - 1;
  const std::function<void()> obstacles[] = {
      [&] { fake_set("no_windows", is_last); },
      [&] { fake_set("no_windows", 1), fake_set("nccl_version", 22809); },
      [&] { fake_set("ranks_per_host", 1); },
      [&] { fake_fail("ncclMemAlloc", is_last ? 0 : -1); },
      [&] { fake_fail("cudaLaunchKernel", is_last ? 0 : -1); },
  };
  connect_group(world());
  for (const auto& put_in_the_way : obstacles) {
    put_in_the_way();
    const FusedCall call(world());
    for (const char* name : {"no_windows", "nccl_version", "ranks_per_host"}) fake_set(name, 0);
    EXPECT(call.is_window == 0 && call.check({DType::Float16, 3, 24, kLlama}) == Route::Nccl, "");
  }
  EXPECT(FusedCall(world(), FusedCall::kBytes + is_last).is_window == 0, "no window where sizes differ");
  EXPECT(FusedCall(world()).is_window == 1, "");
}

TEST(fake_fused_is_one_launch_and_no_copy) {
  connect_group(world());
  const FusedTensors tensors({DType::BFloat16, 2, 64, kLlama}, rank(), world_size());
  const FusedCall call(world());
  const auto run = [&] { tensors.launch(call.sum, nullptr); };
  EXPECT(calls_of("cudaLaunchKernel", run) == 1 && calls_of("cudaMemcpyAsync", run) == 0, "");
  EXPECT(calls_of("ncclAllReduce", run) == 0 && calls_of("cudaEventRecord", run) == 0, "");
  tensors.expect_right();
}

TEST(fake_a_call_records_one_event) {
  connect_group(world());
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  const auto five_sums = [&] {
    for (int turn = 0; turn < 5; ++turn) launch(sum_on(world()), input, output, 1);
  };
  EXPECT(calls_of("cudaEventRecord", [&] { begin_call(kNoReservation), five_sums(), end_call(); }) == 1, "");
  EXPECT(calls_of("cudaEventRecord", five_sums) == 5, "one for each collective outside a call");
}

TEST(fake_a_call_that_dawdles_after_its_collectives_is_no_stall) {
  connect_group(world());
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  begin_call(kNoReservation);
  launch(sum_on(world()), input, output, 1);
  synchronize();
  set_timeout(std::chrono::milliseconds(50));
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  set_timeout(std::chrono::seconds(60));
  EXPECT(!end_call() && output.read()[0] == world_size(), "");
}

TEST(fake_a_call_may_end_inside_a_capture) {
  connect_group(world());
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  begin_call(kNoReservation);
  launch(sum_on(world()), input, output, 1);
  const Graph graph(nullptr, [&] {
    launch(sum_on(world()), input, output, 1);
    EXPECT(!end_call(), "");
  });
  // The watchdog looks in the meantime.
  std::this_thread::sleep_for(std::chrono::milliseconds(60));
  graph.replay();
  EXPECT(output.read()[0] == world_size(), "");
}

TEST(fake_a_graph_of_a_call_has_two_marks_or_none) {
  connect_group(world());
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  const auto kernels_in_graph = [](const std::function<void()>& enqueue) {
    return calls_of("cudaLaunchKernel", [&] { Graph(nullptr, enqueue).replay(), synchronize(); });
  };
  const auto in_a_call = [](ReservationId reservation, const std::function<void()>& enqueue) {
    EXPECT(trtCollectivesBeginCall(reservation) == 0 && trtCollectivesSetCallStream(nullptr) == 0, "");
    enqueue();
    EXPECT(trtCollectivesEndCall() == 0, trtCollectivesLastError());
  };
  const auto five_sums = [&] {
    for (int turn = 0; turn < 5; ++turn) launch(sum_on(world()), input, output, 1);
  };
  EXPECT(kernels_in_graph([&] { in_a_call(kNoReservation, five_sums); }) == 2, "");
  EXPECT(kernels_in_graph(five_sums) == 10, "two for each collective outside a call");

  const FusedTensors tensors({DType::BFloat16, 2, 64, kLlama}, rank(), world_size());
  const FusedCall call(world());
  EXPECT(kernels_in_graph([&] { in_a_call(call.reservation, [&] { tensors.launch(call.sum, nullptr); }); }) == 1, "");

  watch_call(nullptr, /*has_unseen_collectives=*/true);
  EXPECT(kernels_in_graph(five_sums) == 0, "none in an engine's own graph");
}

TEST(fake_neither_a_run_of_replays_nor_a_pause_is_a_stall) {
  const Ranks alone{rank()};
  connect(alone, 0, make_unique_id(), std::chrono::seconds(60));
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  const Graph graph(nullptr, [&] {
    begin_call(kNoReservation), watch_call(nullptr, false);
    for (int turn = 0; turn < 10; ++turn) launch(sum_on(alone), input, output, 1);
    end_call();
  });
  set_timeout(std::chrono::milliseconds(200));
  fake_set("main_delay_us", 2'000);
  for (int replay = 0; replay < 30; ++replay) graph.replay();
  synchronize();
  fake_set("main_delay_us", 0);
  std::this_thread::sleep_for(std::chrono::milliseconds(600));
  set_timeout(std::chrono::seconds(60));
  EXPECT(output.read()[0] == 1, "");
}

TEST(fake_a_symmetric_bucket_is_not_copied) {
  const Ranks all = world();
  connect_group(all);
  const ReservationId reservation = new_reservation();
  int32_t is_window = 0;
  EXPECT(trtCollectivesConnectWindow(reservation, 0, 4096, "symmetric", all.data(), all.size(), &is_window) == 0 &&
             is_window,
         "");
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 2);
  Collective sum = half_of(sum_on(all), Phase::Whole);
  sum.strategy = Strategy::Symmetric;
  begin_call(reservation);
  for (size_t tensors : {1, 2}) {
    Launcher launcher(sum, tensors);
    for (size_t i = 0; i < tensors; ++i)
      launcher.operands()[i] = {input.data(), output.data() + 4 * i, DType::Float32, 1, 1};
    EXPECT(calls_of("cudaMemcpyAsync", [&] { launcher.launch(nullptr); }) == (tensors == 1 ? 2 : 0), tensors);
  }
  end_call();
  EXPECT(output.read() == std::vector<double>(2, world_size()), "");
}

TEST(fake_counts_have_64_bits) {
  const Collective gather = collective_on(world(), Kind::AllGather);
  const Operand huge{nullptr, nullptr, DType::Float32, int64_t{1} << 20, int64_t{1} << 20};
  EXPECT(gather.output_bytes(huge) == (size_t{1} << 42) * world_size(), "");
}

// Each call fails in turn, in each position. Under capture too, where no graph may come of it.
TEST(fake_any_failed_call_is_an_error) {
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
        const long before = fake_get(function);
        fake_fail(function, skip);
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
        const bool injected = fake_get(function) - before > skip;
        fake_fail(function, -1);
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

TEST(fake_watchdog_leaves_a_capture_alone) {
  connect_group(world());
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  // This keeps an event pending, which the watchdog queries during the capture.
  fake_set("main_delay_us", 100'000);
  launch(sum_on(world()), input, output, 1);
  cudaGraph_t graph = nullptr;
  cudaStreamBeginCapture(nullptr, cudaStreamCaptureModeGlobal);
  launch(sum_on(world()), input, output, 1);
  std::this_thread::sleep_for(std::chrono::milliseconds(80));
  fake_set("main_delay_us", 0);
  EXPECT(cudaStreamEndCapture(nullptr, &graph) == cudaSuccess, "");
  cudaGraphDestroy(graph);
}

TEST(fake_connections_do_not_leak) {
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  const Ranks all = world();
  const long before = fake_get("live_objects");
  for (int round = 0; round < 100; ++round) {
    connect_group(all);
    const ReservationId reservation = reserve(1);
    allocate_slot(reservation, 1, 4096, &all);
    EXPECT(register_window(reservation, 1), "");
    EXPECT(open_mailboxes(reservation, 1), "");
    const long connected = fake_get("live_objects");
    launch(sum_on(all), input, output, 1);
    EXPECT(fake_get("live_objects") == connected && output.read()[0] == world_size(), "");
    disconnect();
  }
  EXPECT(fake_get("live_objects") == before, "");
}

// It has a prefix of its own because it is slow, and the number of ranks does not bear on it.
TEST(endurance_launches_do_not_leak) {
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  connect_group(world());
  const long connected = fake_get("live_objects");
  for (int call = 0; call < 10'000; ++call) launch(sum_on(world()), input, output, 1);
  EXPECT(fake_get("live_objects") == connected && output.read()[0] == world_size(), "");
}

// The watchdog must end these. The host waits for the device inside the call, before or after it has an event.
static void stall(bool ends_the_call) {
  connect_group(world());
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, world_size());
  set_timeout(std::chrono::milliseconds(300));
  if (rank() == 1) std::this_thread::sleep_for(std::chrono::seconds(30));
  begin_call(kNoReservation);
  launch(sum_on(world()), input, output, 1);
  launch(collective_on(world(), Kind::AllGather), input, output, 1);
  if (ends_the_call) end_call();
  synchronize();
}
TEST(stall_inside_a_call) { stall(false); }
TEST(stall_after_a_call) { stall(true); }

enum class Captured { WholeCall, OutsideCalls, ByAnEngine };

// The first replay is in time, and rank 1 never comes to the second.
static void stall_in_replay(Captured how) {
  connect_group(world());
  const Tensor input(DType::Float32, {1.0}), output(DType::Float32, 1);
  const auto in_a_call_if = [&](Captured chosen, const std::function<void()>& body) {
    if (how == chosen) begin_call(kNoReservation), watch_call(nullptr, how == Captured::ByAnEngine);
    body();
    if (how == chosen) end_call();
  };
  std::optional<Graph> graph;
  const auto sum = [&] { launch(sum_on(world()), input, output, 1); };
  in_a_call_if(Captured::ByAnEngine, [&] {
    graph.emplace(nullptr, [&] { in_a_call_if(Captured::WholeCall, sum); });
    graph->replay();
  });
  synchronize();
  set_timeout(std::chrono::milliseconds(300));
  if (rank() == 1) std::this_thread::sleep_for(std::chrono::seconds(30));
  in_a_call_if(Captured::ByAnEngine, [&] { graph->replay(); });
  synchronize();
}
TEST(stall_in_a_graph_of_a_call) { stall_in_replay(Captured::WholeCall); }
TEST(stall_in_a_graph_outside_calls) { stall_in_replay(Captured::OutsideCalls); }
TEST(stall_in_a_graph_of_an_engine) { stall_in_replay(Captured::ByAnEngine); }

// These must end the process: they show that the fake is strict.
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
