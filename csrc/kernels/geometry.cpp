#include "kernels/geometry.h"

#include <algorithm>

#include "kernels/packet.h"

namespace trtc {

Geometry geometry_of(const BoundEpilogue& epilogue, unsigned packets_per_thread) {
  const size_t lanes = sizeof(Packet) / size_of(epilogue.dtype);
  const bool has_ragged_rows = epilogue.width % lanes != 0;
  bool needs_rows = false;
  bool is_aligned = !has_ragged_rows && is_packet_aligned(epilogue.input) && is_packet_aligned(epilogue.output);
  for (int index = 0; index < epilogue.step_count; ++index) {
    const BoundStep& step = epilogue.steps[index];
    needs_rows |= step.is_norm() || (step.kind == StepKind::Bias && has_ragged_rows);
    is_aligned &= is_packet_aligned(step.addend) && is_packet_aligned(step.kept) &&
                  is_packet_aligned(step.weights.data) && is_packet_aligned(step.shift.data);
  }

  const size_t packets = divide_up(needs_rows ? epilogue.width : epilogue.elements, lanes);
  const size_t warps = divide_up(packets, size_t{packets_per_thread} * kWarpThreads);
  const auto threads = static_cast<unsigned>(std::min<size_t>(warps * kWarpThreads, kMaxBlockThreads));
  if (!needs_rows) return {Form::Flat, threads, divide_up(packets, threads)};
  const size_t rows = epilogue.elements / epilogue.width;
  if (is_aligned && packets <= size_t{kHeldPackets} * threads) return {Form::HeldRows, threads, rows};
  return {Form::StoredRows, threads, divide_up(rows, rows_in_tile(epilogue.width, lanes))};
}

}  // namespace trtc
