// One thread's share of a row, in each Form. The epilogue's steps are written against what these have in common:
//
//   read(visit)           calls visit(place, packet) for each packet of the share
//   update(fetch, apply)  replaces each packet by apply(place, packet, fetch(place))
#pragma once

#include "kernels/geometry.h"
#include "kernels/values.cuh"

namespace trtc {

// Where a packet's elements are in the tensor and in their row, and how many it has.
struct Place {
  size_t first;
  size_t column;
  int count;
};

template <typename T>
struct LonePacket {
  static constexpr bool kAligned = false, kIsWholeRow = false;

  template <typename Visit>
  TRTC_DEVICE void read(Visit visit) const {
    visit(place, packet);
  }
  template <typename Fetch, typename Apply>
  TRTC_DEVICE void update(Fetch fetch, Apply apply) {
    packet = apply(place, packet, fetch(place));
  }

  Place place;
  Packet packet;
};

template <typename T>
class HeldRow {
 public:
  static constexpr bool kAligned = true, kIsWholeRow = true;

  TRTC_DEVICE HeldRow(size_t start, size_t width) : start_(start), width_(static_cast<unsigned>(width)) {}

  // For a fetch that is one load, so that all are in flight together.
  template <typename Fetch>
  TRTC_DEVICE void fill_at_once(Fetch fetch) {
    for_each([&](unsigned held, Place place) { held_[held] = fetch(place); });
  }
  // For a fetch that polls. Its code is long, and a copy for each packet would only miss the instruction cache.
  template <typename Fetch>
  TRTC_DEVICE void fill_in_turn(Fetch fetch) {
    TRTC_NO_UNROLL
    for (unsigned turn = 0; turn < kHeldPackets && place_of(turn).column < width_; ++turn) {
      const Packet packet = fetch(place_of(turn));
      // An index that is not a constant would move the array out of the registers.
      TRTC_UNROLL
      for (unsigned held = 0; held < kHeldPackets; ++held) {
        if (held == turn) held_[held] = packet;
      }
    }
  }

  template <typename Visit>
  TRTC_DEVICE void read(Visit visit) const {
    for_each([&](unsigned held, Place place) { visit(place, held_[held]); });
  }
  // All loads are under way before the first is needed.
  template <typename Fetch, typename Apply>
  TRTC_DEVICE void update(Fetch fetch, Apply apply) {
    decltype(fetch(Place{})) fetched[kHeldPackets] = {};
    for_each([&](unsigned held, Place place) { fetched[held] = fetch(place); });
    for_each([&](unsigned held, Place place) { held_[held] = apply(place, held_[held], fetched[held]); });
  }

 private:
  TRTC_DEVICE Place place_of(unsigned held) const {
    const unsigned column = (held * blockDim.x + threadIdx.x) * kLanes<T>;
    return {start_ + column, column, kLanes<T>};
  }
  template <typename Visit>
  TRTC_DEVICE void for_each(Visit visit) const {
    TRTC_UNROLL
    for (unsigned held = 0; held < kHeldPackets; ++held) {
      if (place_of(held).column < width_) visit(held, place_of(held));
    }
  }

  size_t start_;
  unsigned width_;
  Packet held_[kHeldPackets] = {};
};

// A thread has the same columns as in a HeldRow, and reads back only what it wrote itself.
template <typename T>
struct StoredRow {
  static constexpr bool kAligned = false, kIsWholeRow = true;

  template <typename Visit>
  TRTC_DEVICE void read(Visit visit) const {
    for (size_t column = threadIdx.x * kLanes<T>; column < width; column += blockDim.x * kLanes<T>) {
      const Place place{start + column, column, lanes_before<T>(width, column)};
      visit(place, load<T, false>(tensor, place.first, place.count));
    }
  }
  template <typename Fetch, typename Apply>
  TRTC_DEVICE void update(Fetch fetch, Apply apply) {
    read([&](Place place, Packet packet) {
      store<T, false>(tensor, place.first, place.count, apply(place, packet, fetch(place)));
    });
  }

  void* tensor;
  size_t start;
  size_t width;
};

}  // namespace trtc
