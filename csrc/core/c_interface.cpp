#include <cstring>
#include <numeric>

#include "core/windows.h"
#include "include/trt_collectives.h"

namespace {

static_assert(sizeof(TrtCollectivesUniqueId) == sizeof(ncclUniqueId));

template <typename Body>
int32_t status_of(Body body) noexcept {
  try {
    body();
    return 0;
  } catch (const std::exception& error) {
    trtc::last_error() = error.what();
    return 1;
  }
}

}  // namespace

const char* trtCollectivesLastError() { return trtc::last_error().c_str(); }

int32_t trtCollectivesGetUniqueId(TrtCollectivesUniqueId* id) {
  return status_of([&] {
    if (!id) trtc::fail("id is null");
    std::memcpy(id->bytes, trtc::make_unique_id().internal, sizeof id->bytes);
  });
}

int32_t trtCollectivesConnect(const int32_t* ranks, int32_t size, int32_t position, const TrtCollectivesUniqueId* id,
                              int64_t timeoutMilliseconds) {
  return status_of([&] {
    if (!ranks || size <= 0 || !id) trtc::fail("connecting needs ranks and an id");
    ncclUniqueId unique_id;
    std::memcpy(unique_id.internal, id->bytes, sizeof id->bytes);
    trtc::connect({ranks, ranks + size}, position, unique_id, std::chrono::milliseconds(timeoutMilliseconds));
    // Whether an engine will need it is not known here. The first that does then fails.
    trtc::fault_of_epilogue_kernel();
  });
}

int32_t trtCollectivesDisconnect() { return status_of(trtc::disconnect); }

int32_t trtCollectivesReserve(const size_t* slotBytes, int32_t slotCount, int64_t* reservation) {
  return status_of([&] {
    if (!reservation || (slotCount > 0 && !slotBytes)) trtc::fail("reserving needs sizes and a place for the result");
    *reservation = trtc::new_reservation();
    for (int32_t slot = 0; slot < slotCount; ++slot) trtc::allocate_slot(*reservation, slot, slotBytes[slot], nullptr);
  });
}

int32_t trtCollectivesConnectWindow(int64_t reservation, int32_t slot, size_t bytes, const char* strategy,
                                    const int32_t* ranks, int32_t size, int32_t* isWindow) {
  return status_of([&] {
    if (!strategy || !ranks || size <= 0 || !isWindow) {
      trtc::fail("a window needs a strategy, ranks and a place for the result");
    }
    *isWindow =
        trtc::reserve_window(reservation, slot, bytes, {ranks, ranks + size}, trtc::parse<trtc::Strategy>(strategy));
  });
}

int32_t trtCollectivesSetFusedRule(int64_t reservation, const char* rule) {
  return status_of([&] {
    if (!rule) trtc::fail("rule is null");
    trtc::choose_rule(reservation, trtc::RuleChoice::parse(rule));
  });
}

int32_t trtCollectivesGetFusedRule(int64_t reservation, int32_t slot, size_t* oneShotBytes, size_t* twoShotBytes) {
  return status_of([&] {
    if (!oneShotBytes || !twoShotBytes) trtc::fail("a rule needs a place for each size");
    const trtc::SizeRule rule = trtc::rule_of(reservation, slot);
    *oneShotBytes = rule.one_shot_bytes;
    *twoShotBytes = rule.two_shot_bytes;
  });
}

int32_t trtCollectivesCarryExchanges(int64_t reservation, const int32_t* ranks, int32_t size) {
  return status_of([&] {
    if (!ranks || size <= 0) trtc::fail("exchanges need ranks");
    const trtc::Ranks group(ranks, ranks + size);
    std::vector<int32_t> positions(group.size());
    std::iota(positions.begin(), positions.end(), 0);
    trtc::set_p2p_communicator(reservation, group, group, positions);
  });
}

int32_t trtCollectivesBeginCall(int64_t reservation) {
  return status_of([&] { trtc::begin_call(reservation); });
}

int32_t trtCollectivesSetCallStream(void* stream) {
  return status_of([&] { trtc::watch_call(static_cast<cudaStream_t>(stream), /*has_unseen_collectives=*/false); });
}

int32_t trtCollectivesEndCall() {
  return status_of([] {
    if (const auto failure = trtc::end_call()) trtc::fail(*failure);
  });
}
