// The fused all-reduce, with the ranks as streams of one process. Where a test cites a thread on GitHub, another
// library once had that bug.
#include <cmath>
#include <cstring>
#include <random>
#include <thread>

#include "fused_case.h"
#include "shared_device.h"

using namespace harness;

// Null on a GPU.
extern "C" __attribute__((weak)) void fake_set(const char* name, long value);

namespace {

constexpr Algorithm kAlgorithms[] = {Algorithm::OneShot, Algorithm::TwoShot};
constexpr size_t kMailboxBytes = 1 << 20;

std::optional<Algorithm> by_estimate(size_t bytes, int ranks, size_t mailbox_bytes) {
  return algorithm_for(bytes, ranks, mailbox_bytes, estimated_rule(ranks));
}

// Calls that are all launched before any is awaited, so that ranks can drift apart.
class Calls {
 public:
  explicit Calls(int ranks, size_t mailbox_bytes = kMailboxBytes) : device(ranks, mailbox_bytes) {
    for (int rank = 0; rank < ranks; ++rank) {
      device.mailboxes(rank).resident_blocks = std::max(device.mailboxes(rank).resident_blocks, 3u);
    }
    if (const char* seconds = std::getenv("TRT_COLLECTIVES_TEST_DEADLINE")) device.set_timeout(std::atof(seconds));
  }

  // `vary` may change what a rank need not share with its peers.
  void add(const FusedCase& shape, Algorithm algorithm, const std::function<void(int, FusedCase&)>& vary = nullptr) {
    for (int rank = 0; rank < device.ranks(); ++rank) {
      FusedCase own = shape;
      if (vary) vary(rank, own);
      const BoundEpilogue bound = tensors_.emplace_back(own, rank, device.ranks()).bound();
      calls_.push_back({bound, device.mailboxes(rank), algorithm, {count(), 7, 0, false}});
    }
  }
  int count() const { return static_cast<int>(calls_.size()) / device.ranks(); }
  FusedTensors& tensors(int call, int rank) { return tensors_[call * device.ranks() + rank]; }
  FusedAllReduce& call(int call, int rank) { return calls_[call * device.ranks() + rank]; }

  void launch(int index, int rank) { fused_all_reduce(call(index, rank), device.stream(rank)); }
  void run(const std::function<int(int)>& delay_of_rank = nullptr) {
    for (int index = 0; index < count(); ++index) {
      for (int rank = 0; rank < device.ranks(); ++rank) {
        if (const int microseconds = delay_of_rank ? delay_of_rank(rank) : 0) delay(device.stream(rank), microseconds);
        launch(index, rank);
      }
    }
    device.finish();
  }
  void expect_right() {
    for (const FusedTensors& tensors : tensors_) tensors.expect_right();
    EXPECT(device.are_mailboxes_empty(), "");
  }
  void expect_same_bits() {
    for (int index = 0; index < count(); ++index) {
      for (int rank = 1; rank < device.ranks(); ++rank) {
        EXPECT(tensors(index, rank).bits() == tensors(index, 0).bits(), "in call ", index, " on rank ", rank);
      }
    }
  }
  void check(const std::function<int(int)>& delay_of_rank = nullptr) {
    run(delay_of_rank);
    expect_right();
  }

  SharedDevice device;

 private:
  std::deque<FusedTensors> tensors_;
  std::vector<FusedAllReduce> calls_;
};

// Each rank sends 32 copies of its term, so that whole words and packets hold nothing else.
std::string sum_of(DType dtype, const std::vector<std::string>& terms, Algorithm algorithm) {
  Calls calls(terms.size());
  calls.add({dtype, 1, 32}, algorithm);
  for (size_t rank = 0; rank < terms.size(); ++rank) {
    std::string bytes;
    for (int copy = 0; copy < 32; ++copy) bytes += terms[rank];
    calls.tensors(0, rank).input().write_bytes(bytes);
  }
  calls.run();
  calls.expect_same_bits();
  return calls.tensors(0, 0).output().read_bytes().substr(0, size_of(dtype));
}

std::string bytes_of(DType dtype, double value) { return Tensor(dtype, {value}).read_bytes(); }

double sum_of(DType dtype, std::initializer_list<double> terms, Algorithm algorithm) {
  std::vector<std::string> bytes;
  for (double term : terms) bytes.push_back(bytes_of(dtype, term));
  Tensor sum(dtype, 1);
  sum.write_bytes(sum_of(dtype, bytes, algorithm));
  return sum.read()[0];
}

}  // namespace

TEST(protocol_every_group_size) {
  for (int ranks = 2; ranks <= kMaxFusedRanks; ++ranks) {
    Calls calls(ranks);
    for (Algorithm algorithm : kAlgorithms) {
      for (size_t width : {40, 13}) calls.add({kFloatTypes[ranks % 3], 5, width, kLlama, calls.count()}, algorithm);
    }
    calls.check();
    calls.expect_same_bits();
  }
}

TEST(protocol_every_type_and_epilogue) {
  Calls calls(3);
  for (DType dtype : kFloatTypes) {
    for (const char* epilogue : kEpilogues) {
      for (size_t width : {64, 21})
        calls.add({dtype, 9, width, epilogue, calls.count()}, kAlgorithms[calls.count() / 3 % 2]);
    }
  }
  calls.check();
  calls.expect_same_bits();
}

// The grid changes from call to call, which breaks a parity that is kept for each block.
TEST(protocol_changing_sizes_and_random_delays) {
  std::mt19937 random(1);
  Calls calls(3);
  for (int call = 0; call < 150; ++call) {
    const FusedCase shape{kFloatTypes[random() % 3], 1 + random() % 6, 4 * (1 + random() % 24),
                          kEpilogues[random() % 3], call};
    calls.add(shape, kAlgorithms[random() % 2]);
    calls.call(call, random() % 3).clearing = call % 5 ? Clearing::Exchange : Clearing::Store;
  }
  calls.check([&](int) { return random() % 4 ? 0 : random() % 3000; });
}

// Rank 0 has one block, and on the fake it reads late. So it has not yet read a call when its peers send the next,
// which is larger or smaller.
TEST(protocol_peers_a_whole_call_ahead) {
  for (Algorithm algorithm : kAlgorithms) {
    Calls calls(3);
    calls.device.mailboxes(0).resident_blocks = 1;
    for (size_t rows : {24, 3, 24, 24, 11, 5, 24, 7})
      calls.add({DType::Float32, rows, 32, kLlama, calls.count()}, algorithm);
    for (int call = 0; call < calls.count(); ++call) {
      for (int rank = 0; rank < 3; ++rank) {
        if (fake_set) fake_set("late_reader_us", rank == 0 ? 40'000 : 0);
        calls.launch(call, rank);
      }
    }
    calls.device.finish();
    calls.expect_right();
  }
}

TEST(protocol_ranks_share_only_the_bytes) {
  Calls calls(4);
  for (Algorithm algorithm : kAlgorithms) {
    for (DType dtype : kFloatTypes) {
      calls.add({dtype, 6, 56, kLlama, calls.count()}, algorithm, [](int rank, FusedCase& shape) {
        shape.is_skewed = rank == 1;
        if (rank == 2) shape.rows = 48, shape.width = 7;
        if (rank == 3) shape.epilogue = "none";
      });
    }
  }
  calls.check();
  for (int call = 0; call < calls.count(); ++call) {
    EXPECT(calls.tensors(call, 0).bits() == calls.tensors(call, 1).bits(), "alignment to change no bit");
  }
}

TEST(protocol_sums_in_fp32_in_rank_order) {
  for (Algorithm algorithm : kAlgorithms) {
    EXPECT(sum_of(DType::Float16, {60000, 60000, -60000}, algorithm) == 60000, "no overflow on the way");
    EXPECT(sum_of(DType::BFloat16, {256, 1, 1}, algorithm) == 258, "no rounding on the way");
    EXPECT(sum_of(DType::Float32, {1e8, 1, -1e8, 1}, algorithm) == 1, "the order of the ranks");
  }
}

// Subnormals: flashinfer-ai/flashinfer#3304. Negative zero: NVIDIA/TensorRT-LLM#4226.
TEST(protocol_no_value_is_taken_for_an_empty_word) {
  for (Algorithm algorithm : kAlgorithms) {
    for (DType dtype : kFloatTypes) {
      const double tiny = dtype == DType::Float16 ? 0x1p-24 : dtype == DType::BFloat16 ? 0x1p-133 : 0x1p-149;
      EXPECT(sum_of(dtype, {-tiny, -tiny, -tiny}, algorithm) == -3 * tiny, name_of(dtype));
      const double zero = sum_of(dtype, {-0.0, -0.0, -0.0}, algorithm);
      EXPECT(zero == 0 && std::signbit(zero), name_of(dtype));
      EXPECT(sum_of(dtype, {1.0, -HUGE_VAL}, algorithm) == -HUGE_VAL, name_of(dtype));

      const std::string all_ones(size_of(dtype), static_cast<char>(0xFF));
      Tensor sum(dtype, 1);
      sum.write_bytes(sum_of(dtype, {all_ones, bytes_of(dtype, 1), all_ones}, algorithm));
      EXPECT(std::isnan(sum.read()[0]), name_of(dtype));
    }
  }
}

// Rows that leave a warp partly idle (flashinfer-ai/flashinfer#3880), fill the registers, or outgrow them.
TEST(protocol_any_row_width) {
  Calls calls(2);
  for (size_t width : {1, 3, 8, 8 * 33, 8 * 47, 1001, 8 * 513, 16384, 16392}) {
    calls.add({DType::BFloat16, width < 2000 ? 3u : 1u, width, kLlama, calls.count()}, kAlgorithms[calls.count() % 2]);
  }
  calls.check();
}

// Shares of unequal size, or of nothing (flashinfer-ai/flashinfer#4473).
TEST(protocol_two_shots_of_any_length) {
  for (int ranks : {3, 8}) {
    Calls calls(ranks);
    for (size_t elements : {1, 9, 17, 8 * 7 + 1, 8 * 9, 8 * 25 + 3}) {
      calls.add({DType::Float16, 1, elements, "residual", calls.count()}, Algorithm::TwoShot);
    }
    calls.check();
  }
}

// More tokens than the buffer holds (flashinfer-ai/flashinfer#1991).
TEST(protocol_messages_at_the_limit) {
  constexpr size_t kBytes = 2 * 60 * sizeof(Packet);
  Calls calls(3, kBytes);
  EXPECT(by_estimate(320, 3, kBytes) == Algorithm::OneShot && by_estimate(321, 3, kBytes) == Algorithm::TwoShot, "");
  EXPECT(by_estimate(480, 3, kBytes) == Algorithm::TwoShot && !by_estimate(481, 3, kBytes), "");
  EXPECT(!by_estimate(0, 3, kBytes), "an empty message to take no turn");
  for (size_t elements : {80, 80, 120, 120, 80}) {
    calls.add({DType::Float32, 1, elements, "none", calls.count()}, *by_estimate(4 * elements, 3, kBytes));
  }
  calls.check();
  calls.add({DType::Float32, 1, 121}, Algorithm::TwoShot);
  expect_error("does not suit mailboxes", [&] { calls.launch(5, 0); });
}

TEST(protocol_size_rule_weighs_traffic_against_latency) {
  constexpr size_t kBytes = 16 << 20;
  EXPECT(by_estimate(4 << 20, 2, kBytes) == Algorithm::OneShot && !by_estimate((4 << 20) + 1, 2, kBytes), "");
  EXPECT(by_estimate(128 << 10, 8, kBytes) == Algorithm::OneShot, "");
  EXPECT(by_estimate(256 << 10, 8, kBytes) == Algorithm::TwoShot, "");
  EXPECT(by_estimate(256 << 10, 4, kBytes) == Algorithm::OneShot, "");
}

TEST(protocol_measured_rule_follows_the_times) {
  const auto gives = [](const std::vector<Timing>& timings, size_t one_shot_bytes, size_t two_shot_bytes) {
    const SizeRule rule = fastest_rule(timings);
    return rule.one_shot_bytes == one_shot_bytes && rule.two_shot_bytes == two_shot_bytes;
  };
  EXPECT(gives({{8, 5, 7, 20}, {16, 9, 8, 20}, {32, HUGE_VAL, 15, 21}, {64, HUGE_VAL, 30, 22}}, 8, 32), "");
  EXPECT(gives({{8, 9, 9, 5}, {16, 9, 9, 5}}, 0, 0) && gives({{8, 5, 9, 9}, {16, 5, 9, 9}}, 16, 16), "");
  EXPECT(gives({{8, 5, 7, 20}, {16, 6, 8, 5.9}, {32, 7, 9, 20}}, 32, 32), "a near tie not to end the kernel's range");
}

// Launched too early, a kernel reads what the one before it has not yet written (flashinfer-ai/flashinfer#5081).
TEST(protocol_each_call_reads_the_last_ones_output) {
  Calls calls(2);
  for (int call = 0; call < 10; ++call) calls.add({DType::Float32, 4, 64}, kAlgorithms[call % 2]);
  for (int rank = 0; rank < 2; ++rank) {
    calls.tensors(0, rank).input().write(std::vector<double>(256, 1));
    for (int call = 1; call < 10; ++call)
      calls.call(call, rank).epilogue.input = calls.tensors(call - 1, rank).output().data();
  }
  calls.run();
  EXPECT(calls.tensors(9, 1).output().read() == std::vector<double>(256, 1024), "");
}

// An odd number of calls, so that each replay starts on the other buffer, and eager calls in between.
TEST(protocol_replays_in_a_graph) {
  Calls calls(3);
  for (size_t rows : {2, 7, 1}) calls.add({DType::BFloat16, rows, 64, kLlama}, kAlgorithms[calls.count() % 2]);
  std::deque<Graph> graphs;
  for (int rank = 0; rank < 3; ++rank) {
    graphs.emplace_back(calls.device.stream(rank), [&] {
      for (int call = 0; call < 3; ++call) calls.launch(call, rank);
    });
  }
  for (int round = 1; round <= 5; ++round) {
    for (int index = 0; index < 9; ++index) calls.tensors(index / 3, index % 3).refill(3 * round + index / 3);
    if (round == 4) {
      calls.run();
    } else {
      for (const Graph& graph : graphs) graph.replay();
      calls.device.finish();
    }
    calls.expect_right();
  }
}

// In two shots, rank 0 also waits for the sums of ranks 1 and 2, which are alive.
TEST(protocol_deadline_names_the_call_and_the_rank_in_a_replayed_graph) {
  for (Algorithm algorithm : kAlgorithms) {
    Calls calls(4);
    for (int call = 0; call < 2; ++call) calls.add({DType::Float32, 4, 128, kLlama, call}, algorithm);
    // Each process has an alarm of its own.
    const auto of_the_others = make_mapped_memory<Alarm>(1);
    of_the_others[0].timeout_nanoseconds = 60'000'000'000;
    for (int rank = 1; rank < 4; ++rank) calls.call(1, rank).mailboxes.alarm = of_the_others.get();
    const Graph graph(calls.device.stream(0), [&] { calls.launch(0, 0), calls.launch(1, 0); });
    // After the capture, as a later connect would set it.
    calls.device.set_timeout(0.5);
    const auto began = std::chrono::steady_clock::now();
    const auto seconds = [&] {
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
    };
    for (int rank = 1; rank < 4; ++rank) calls.launch(0, rank);
    graph.replay();
    for (int rank = 1; rank < 3; ++rank) calls.launch(1, rank);

    std::optional<Stall> stall;
    while (!(stall = calls.device.take_stall()) && seconds() < 4)
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    const double waited = seconds();
    const bool is_running = cudaStreamQuery(calls.device.stream(0)) == cudaErrorNotReady;
    calls.device.set_timeout(10);
    calls.launch(1, 3);
    check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
    EXPECT(stall && stall->serial == 1 && stall->group == 7 && waited >= 0.5, "after ", waited, " s");
    EXPECT(stall->missing == 3, "but it names rank ", int{stall->missing});
    EXPECT(is_running, "a late kernel to hold back its outputs");
    calls.expect_right();
  }
}
