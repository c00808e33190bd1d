#include <algorithm>

#include "core/error.h"
#include "kernels/all_reduce.h"

namespace trtc {
namespace {

// Two-shot waits for a second trip over the link. This is an estimate of what NVLink carries in that time, about
// 2 microseconds. It has not been measured; `make gpu-check` times both algorithms at each size.
constexpr size_t kBytesPerTrip = 768 << 10;
// The kernel counts packets in 32 bits.
constexpr size_t kMaxBufferPackets = size_t{1} << 30;

bool fits(Algorithm algorithm, size_t packets, size_t ranks, size_t buffer_packets) {
  const size_t needed = algorithm == Algorithm::OneShot ? ranks * packets : 2 * ranks * divide_up(packets, ranks);
  return packets > 0 && needed <= std::min(buffer_packets, kMaxBufferPackets);
}

}  // namespace

std::optional<Algorithm> algorithm_for(size_t bytes, int ranks, size_t mailbox_bytes) {
  const size_t packets = divide_up(bytes, sizeof(Packet)), buffer_packets = mailbox_bytes / sizeof(Packet) / 2;
  // A rank sends bytes * (n - 1) in one shot, and 2 * bytes * (n - 1) / n in two. For two ranks that is the same.
  const size_t saved_by_two_shots = ranks > 2 ? bytes / ranks * (ranks - 1) * (ranks - 2) : 0;
  if (saved_by_two_shots <= kBytesPerTrip && fits(Algorithm::OneShot, packets, ranks, buffer_packets)) {
    return Algorithm::OneShot;
  }
  if (fits(Algorithm::TwoShot, packets, ranks, buffer_packets)) return Algorithm::TwoShot;
  return std::nullopt;
}

Geometry geometry_of(const FusedAllReduce& call) {
  const Mailboxes& mailboxes = call.mailboxes;
  const size_t packets = divide_up(call.epilogue.elements * size_of(call.epilogue.dtype), sizeof(Packet));
  if (!fits(call.algorithm, packets, mailboxes.ranks, mailboxes.buffer_packets)) {
    fail("a message of ", packets, " packets does not suit mailboxes of ", mailboxes.buffer_packets);
  }
  // Latency counts here, so a row is spread over as many threads as possible, and further blocks help to send.
  Geometry geometry = geometry_of(call.epilogue, 1);
  const size_t sent = call.algorithm == Algorithm::OneShot ? packets * (mailboxes.ranks - 1) : packets;
  const size_t useful = std::max(geometry.blocks, divide_up(sent, geometry.threads));
  // A block that had to wait for another one's place would never send what the peers' blocks wait for.
  geometry.blocks = std::min<size_t>(useful, mailboxes.resident_blocks);
  return geometry;
}

}  // namespace trtc
