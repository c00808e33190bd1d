// The kernels' self-test, with faults and clocks that only the fake has.
#include <thread>

#include "fake/control.h"
#include "fused_call.h"

using namespace harness;

namespace {

using Rule = std::pair<size_t, size_t>;
// Two algorithms in three types and three forms and with wide rows, and the largest grid.
constexpr long kCheckedLaunches = 21;
// For messages of up to 96 KiB, and the least that there can be.
constexpr size_t kRoomy = 384 << 10, kTiny = 1;
const FusedCase kSmall{DType::Float16, 3, 24, kLlama};

// A setting for as long as this lives.
struct Setting {
  Setting(const char* name, long value) : name(name), before(fake_get(name)) { fake_set(name, value); }
  ~Setting() { fake_set(name, before); }
  const char* name;
  long before;
};

int last() { return world_size() - 1; }
long on_last(long value, long otherwise = 0) { return rank() == last() ? value : otherwise; }
long fused_launches() { return fake_get("wrong_all_reduce"); }
const SelfTests::OfGroup& findings(const Ranks& ranks = world()) {
  return Connections::current()->self_tests.groups[ranks];
}

void connect_anew() {
  disconnect();
  connect_group(world());
}

void expect_fallback(const std::string& failure, const char* rule = "fixed", size_t bytes = FusedCall::kBytes) {
  const FusedCall call(world(), bytes, rule, failure);
  const long before = fused_launches();
  EXPECT(call.is_window == 0 && call.rule() == Rule(0, 0) && call.check(kSmall) == Route::Nccl, "");
  EXPECT(fused_launches() == before, "");
}

int32_t connect_window(const char* strategy, int32_t& is_window) {
  const Ranks all = world();
  return trtCollectivesConnectWindow(new_reservation(), 0, 4096, strategy, all.data(), all.size(), &is_window);
}

unsigned blocks_of(const FusedCall& call) {
  return Connections::current()->slot(call.reservation, 0).peer_memory()->mailboxes_for(nullptr).resident_blocks;
}

}  // namespace

TEST(selftest_any_wrong_launch_on_one_rank_sends_all_to_nccl) {
  for (long launch = 0; launch < kCheckedLaunches; ++launch) {
    connect_anew();
    fake_fail("wrong_all_reduce", on_last(launch, -1));
    expect_fallback(concat("on rank ", last(), ": ", launch < 10 ? "one" : "two", "-shot gave"), "measured", kTiny);
  }
  // The group remembers it until it disconnects.
  const long before = fused_launches();
  expect_fallback("two-shot gave");
  EXPECT(fused_launches() == before, "");
  connect_anew();
  EXPECT(FusedCall(world()).check(kSmall) == Route::OneShot && fused_launches() == before + kCheckedLaunches + 1, "");
}

TEST(selftest_a_stall_on_one_rank_sends_all_to_nccl) {
  const Setting real_time("timer_slowdown", 1), runs("runs_timed_work", 1);
  // In one shot, in two, and while it is timed.
  for (long launch : {0L, 10L, kCheckedLaunches + 3}) {
    connect_anew();
    fake_fail("mute_all_reduce", on_last(launch, -1));
    expect_fallback("it stalled, waiting for rank", "measured", 2048);
    fake_fail("mute_all_reduce", -1);
  }
}

TEST(selftest_an_error_on_one_rank_sends_all_to_nccl) {
  const Setting real_time("timer_slowdown", 1);
  // The first ones are of the ballots and the mailboxes.
  for (const auto& [function, skip] : {std::pair("cudaMalloc", 5), std::pair("cudaLaunchKernel", 3)}) {
    connect_anew();
    fake_fail(function, on_last(skip, -1));
    expect_fallback(concat("on rank ", last(), ": ", function, " failed"), "fixed", kTiny);
  }
}

TEST(selftest_without_memory_to_time_in_it_takes_the_fixed_rule) {
  connect_group(world());
  FusedCall(world(), kTiny, "fixed");
  // The first ones are of the ballots and the mailboxes.
  fake_fail("cudaMalloc", on_last(4, -1));
  EXPECT(FusedCall(world(), kTiny, "measured").is_window == 1 && findings().timings.empty(), "");
}

TEST(selftest_a_late_rank_is_no_stall) {
  const Setting slow("timer_slowdown", 4);
  const Ranks all = world();
  connect_group(all);
  const ReservationId reservation = new_reservation();
  allocate_slot(reservation, 0, 4096, &all);
  EXPECT(register_window(reservation, 0) && open_mailboxes(reservation, 0), "");
  // The kernel's patience is 2 s of the host's time.
  std::this_thread::sleep_for(std::chrono::milliseconds(on_last(2500)));
  const Verdict verdict = test_mailboxes(reservation, 0, 4096);
  EXPECT(verdict.failure.empty() && verdict.timings.size() == 1, verdict.failure);
}

TEST(selftest_mailboxes_are_not_used_before_they_pass) {
  const Ranks all = world();
  connect_group(all);
  const FusedCall call(all, kTiny);
  allocate_slot(call.reservation, 0, 4096, &all);
  EXPECT(register_window(call.reservation, 0) && open_mailboxes(call.reservation, 0), "");
  EXPECT(call.check(kSmall) == Route::Nccl, "");
}

// Each setting is on one rank alone, whose times then hold for all.
TEST(selftest_all_ranks_take_the_slowest_ranks_winners) {
  const auto expect = [](const char* name, long value, Rule rule, Route small, Route large) {
    const Setting slow(name, on_last(value));
    connect_anew();
    const FusedCall call(world(), kRoomy, "measured");
    EXPECT(call.rule() == rule, name, ": ", call.rule().first, ", ", call.rule().second);
    EXPECT(call.check(kSmall) == small && call.check({DType::Float32, 9, 1024}) == large, name);
  };
  // On three ranks, one-shot has room for 64 KiB.
  expect("nccl_ns", 90'000, {64 << 10, 96 << 10}, Route::OneShot, Route::OneShot);
  expect("trip_ns", 90'000, {0, 0}, Route::Nccl, Route::Nccl);
  expect("kernel_bytes_per_ns", 1, {0, 8 << 10}, Route::TwoShot, Route::Nccl);
  expect("kernel_bytes_per_ns", 4, {8 << 10, 32 << 10}, Route::OneShot, Route::Nccl);
}

TEST(selftest_timed_calls_leave_the_mailboxes_fit_for_use) {
  const Setting runs("runs_timed_work", 1);
  connect_group(world());
  const FusedCall call(world(), 3072, "measured");
  EXPECT(!findings().timings.empty(), "");
  // Whatever the rule came to, both buffers are used again.
  Connections::current()->slot(call.reservation, 0).peer_memory()->rule = SizeRule{3072, 3072};
  for (int seed = 0; seed < 2; ++seed) EXPECT(call.check({DType::Float32, 2, 32, kLlama, seed}) == Route::OneShot, "");
}

TEST(selftest_all_groups_share_two_seconds) {
  const Setting slow("kernel_ns", on_last(2'500'000));
  Ranks ranks = world();
  double seconds = 0;
  std::vector<size_t> sizes_timed;
  do {
    connect_group(ranks);
    const FusedCall call(ranks, kRoomy, "measured");
    const std::vector<Timing>& timings = findings(ranks).timings;
    EXPECT(call.rule().second == (timings.empty() ? kRoomy / 4 : timings.back().bytes), call.rule().second);
    seconds += findings(ranks).seconds;
    sizes_timed.push_back(timings.size());
  } while (std::next_permutation(ranks.begin(), ranks.end()) && sizes_timed.size() < 5);
  EXPECT(seconds > 1.5 && seconds <= 2 && sizes_timed.front() == 5 && sizes_timed.back() < 2, seconds);
}

TEST(selftest_nccls_connecting_is_not_counted) {
  connect_group(world());
  const Setting lazy("nccl_connect_ns", 5'000'000'000);
  const FusedCall call(world(), kRoomy, "measured");
  EXPECT(fake_get("nccl_connect_ns") == 0 && findings().timings.size() == 5 && findings().seconds < 0.1, "");
  EXPECT(findings().timings[0].nccl < 25, findings().timings[0].nccl);
}

TEST(selftest_runs_once_unless_the_mailboxes_grow) {
  connect_group(world());
  const auto launches_for = [](size_t bytes, const char* rule, size_t limit) {
    const long before = fused_launches();
    EXPECT(FusedCall(world(), bytes, rule).rule().second == limit, bytes, " ", rule);
    return fused_launches() - before;
  };
  EXPECT(launches_for(3072, "fixed", 768) == kCheckedLaunches && findings().timings.empty(), "");
  EXPECT(launches_for(3072, "measured", 768) > 0 && findings().timings.size() == 1, "");
  EXPECT(launches_for(3072, "measured", 768) == 0 && launches_for(1536, "measured", 384) == 0, "");
  EXPECT(launches_for(kRoomy, "measured", kRoomy / 4) > kCheckedLaunches && findings().timings.size() == 5, "");
  EXPECT(launches_for(kRoomy, "16,32", 32) == 0 && launches_in(world()) == 0 && launches_on(Route::Nccl) == 0, "");
}

TEST(selftest_a_chosen_rule_ignores_the_clock) {
  const Setting slow("trip_ns", 90'000);
  connect_group(world());
  EXPECT(FusedCall(world(), 3072, "fixed").check(kSmall) == Route::OneShot, "");
  for (const auto& [rule, route] :
       {std::pair("144,144", Route::OneShot), std::pair("143,144", Route::TwoShot), std::pair("0,143", Route::Nccl)}) {
    EXPECT(FusedCall(world(), 3072, rule).check(kSmall) == route, rule);
  }
  for (const char* rule : {"", "fast", "1", "1,", "2,1", "-1,2", "1,2,3", "1, 2"}) {
    expect_error("a rule is 'measured'", [&] { FusedCall(world(), 3072, rule); });
  }
  expect_error("differ in the option fused_all_reduce_rule",
               [] { FusedCall(world(), 3072, on_last(1) ? "1,2" : "1,3"); });
}

TEST(selftest_a_wrong_epilogue_is_an_error_on_all_ranks) {
  for (long launch = 0; launch < 9; ++launch) {
    fake_fail("wrong_epilogue", on_last(launch, -1));
    connect_anew();
    expect_error("Compile with fused_all_reduce=False", [] { FusedCall call(world()); });
  }
  // Without a window, each launch fails.
  fake_fail("wrong_epilogue", 0);
  connect_anew();
  const FusedTensors tensors(kSmall, rank(), world_size());
  for (int call = 0; call < 2; ++call) {
    expect_error("failed its self-test",
                 [&] { tensors.launch(collective_on(world(), Kind::AllReduce, Reduction::Sum), nullptr); });
  }
}

TEST(selftest_a_wrong_sum_leaves_the_copy_engines) {
  for (long launch = 0; launch <= 6; ++launch) {
    connect_anew();
    fake_fail("wrong_sum", on_last(launch, -1));
    int32_t is_window = -1;
    EXPECT(connect_window("copy_engine", is_window) == 0 && is_window == (launch == 6), launch);
  }
  fake_fail("wrong_sum", -1);
}

TEST(selftest_a_window_across_hosts_is_none) {
  const Setting hosts("ranks_per_host", 1);
  connect_group(world());
  for (const char* strategy : {"symmetric", "copy_engine", "fused"}) {
    int32_t is_window = -1;
    EXPECT(connect_window(strategy, is_window) == 0 && is_window == 0, strategy);
  }
}

// In these the device reports 6 multiprocessors, of which a rank gets 3.
TEST(selftest_ranks_on_one_gpu_share_its_multiprocessors) {
  const Setting pair("gpu", rank() < 2), taken("absent_multiprocessors", rank() < 2 ? 3 : 0);
  connect_group(world());
  const FusedCall call(world());
  EXPECT(blocks_of(call) == 3 && call.check({DType::Float32, 40, 64, kLlama}) == Route::TwoShot, blocks_of(call));
}

TEST(selftest_a_green_context_bounds_the_grid_of_each_launch) {
  const Setting whole("multiprocessors", 6);
  connect_group(world());
  const FusedCall call(world());
  EXPECT(blocks_of(call) == 6, "");
  const Setting green("green_multiprocessors", 2), part("multiprocessors", 2);
  EXPECT(blocks_of(call) == 2 && call.check({DType::Float32, 40, 64, kLlama}) == Route::TwoShot, "");
}

TEST(selftest_multiprocessors_that_cannot_be_known_of_show_as_a_stall) {
  const Setting slow("timer_slowdown", 2), taken("absent_multiprocessors", 1);
  connect_group(world());
  expect_fallback("it stalled", "fixed", kTiny);
}
