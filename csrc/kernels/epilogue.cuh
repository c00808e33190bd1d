// The arithmetic of the epilogue, apart from where the sum comes from.
#pragma once

#include <cmath>

#include "kernels/rows.cuh"

namespace trtc {

// Every thread of the block must call it, and all get the same bits.
TRTC_DEVICE float block_sum(float value) {
  __shared__ float of_warp[kMaxBlockThreads / kWarpThreads];
  value = warp_sum(value);
  if (threadIdx.x % kWarpThreads == 0) of_warp[threadIdx.x / kWarpThreads] = value;
  __syncthreads();
  float total = 0;
  for (unsigned warp = 0; warp < blockDim.x / kWarpThreads; ++warp) total += of_warp[warp];
  // The next call overwrites the partial sums.
  __syncthreads();
  return total;
}

// The mean over the row of term(element).
template <typename T, typename Row, typename Term>
TRTC_DEVICE float mean_of(const Row& row, size_t width, Term term) {
  float total = 0;
  row.read([&](Place place, Packet packet) {
    const Values<T> values = unpack<T>(packet);
    TRTC_UNROLL
    for (int lane = 0; lane < kLanes<T>; ++lane) total += lane < place.count ? term(values.lanes[lane]) : 0.0f;
  });
  return block_sum(total) / static_cast<float>(width);
}

template <typename T, bool kAligned>
TRTC_DEVICE Values<T> load_coefficients(Coefficients from, Place place) {
  if (!from.is_fp32) return unpack<T>(load<T, kAligned>(from.data, place.column, place.count));
  Values<T> values;
  TRTC_UNROLL
  for (int first = 0; first < kLanes<T>; first += kLanes<float>) {
    const int count = place.count <= first ? 0 : lanes_before<float>(place.count, first);
    const Values<float> part = unpack<float>(load<float, kAligned>(from.data, place.column + first, count));
    TRTC_UNROLL
    for (int lane = 0; lane < kLanes<float>; ++lane) values.lanes[first + lane] = part.lanes[lane];
  }
  return values;
}

template <typename T, typename Row>
TRTC_DEVICE void normalize(const BoundStep& norm, size_t width, Row& row) {
  // The variance is taken around the mean in a second pass, since E[x^2] - E[x]^2 cancels.
  const float mean = norm.kind == StepKind::LayerNorm ? mean_of<T>(row, width, [](float x) { return x; }) : 0.0f;
  const float variance = mean_of<T>(row, width, [&](float x) { return (x - mean) * (x - mean); });
  const float scale = 1.0f / sqrtf(variance + norm.epsilon);

  const auto nothing = [](Place) { return false; };
  row.update(nothing, [&](Place place, Packet packet, bool) {
    Values<T> values = unpack<T>(packet);
    TRTC_UNROLL
    for (float& value : values.lanes) value = (value - mean) * scale;
    if (norm.rounds_first) values = unpack<T>(pack(values));
    if (norm.weight != Weight::None) {
      const Values<T> weights = load_coefficients<T, Row::kAligned>(norm.weights, place);
      // Adding -0 changes nothing, whereas +0 would change -0.
      const float offset = norm.weight == Weight::PlusOne ? 1.0f : -0.0f;
      TRTC_UNROLL
      for (int lane = 0; lane < kLanes<T>; ++lane) values.lanes[lane] *= weights.lanes[lane] + offset;
    }
    if (norm.shifts) add_to(values, load_coefficients<T, Row::kAligned>(norm.shift, place));
    return pack(values);
  });
}

template <typename T, typename Row>
TRTC_DEVICE void write_row(void* tensor, const Row& row) {
  row.read([&](Place place, Packet packet) { store<T, Row::kAligned>(tensor, place.first, place.count, packet); });
}

template <typename T, typename Row>
TRTC_DEVICE void run_steps(const BoundEpilogue& epilogue, Row& row) {
  for (int index = 0; index < epilogue.step_count; ++index) {
    const BoundStep& step = epilogue.steps[index];
    if (step.kind == StepKind::Keep) {
      write_row<T>(step.kept, row);
    } else if (step.kind == StepKind::Bias || step.kind == StepKind::Residual) {
      const auto fetch = [&](Place place) {
        return load<T, Row::kAligned>(step.addend, step.kind == StepKind::Bias ? place.column : place.first,
                                      place.count);
      };
      row.update(fetch, [](Place, Packet packet, Packet addend) {
        Values<T> values = unpack<T>(packet);
        add_to(values, unpack<T>(addend));
        return pack(values);
      });
    } else if constexpr (Row::kIsWholeRow) {
      normalize<T>(step, epilogue.width, row);
    }
  }
}

// The whole grid's work. sum_at(first, count) gives the packet of the sum that starts at element `first`, a multiple
// of kLanes<T>. It is called exactly once for each packet, whatever the form.
template <typename T, Form kForm, bool kSumPolls, typename SumAt>
TRTC_DEVICE void run_epilogue(const BoundEpilogue& epilogue, SumAt sum_at) {
  const size_t elements = epilogue.elements, width = epilogue.width;
  if constexpr (kForm == Form::Flat) {
    for (size_t first = thread_in_grid() * kLanes<T>; first < elements; first += threads_in_grid() * kLanes<T>) {
      const Place place{first, first % width, lanes_before<T>(elements, first)};
      LonePacket<T> packet{place, sum_at(first, place.count)};
      run_steps<T>(epilogue, packet);
      write_row<T>(epilogue.output, packet);
    }
  } else if constexpr (kForm == Form::HeldRows) {
    for (size_t start = blockIdx.x * width; start < elements; start += gridDim.x * width) {
      HeldRow<T> row(start, width);
      const auto fetch = [&](Place place) { return sum_at(place.first, place.count); };
      kSumPolls ? row.fill_in_turn(fetch) : row.fill_at_once(fetch);
      run_steps<T>(epilogue, row);
      write_row<T>(epilogue.output, row);
    }
  } else {
    // A packet may straddle rows, so one block takes all the rows that share packets.
    const size_t tile = rows_in_tile(width, kLanes<T>) * width;
    for (size_t start = blockIdx.x * tile; start < elements; start += gridDim.x * tile) {
      const size_t end = start + tile < elements ? start + tile : elements;
      for (size_t first = start + threadIdx.x * kLanes<T>; first < end; first += blockDim.x * kLanes<T>) {
        const int count = lanes_before<T>(end, first);
        store<T, false>(epilogue.output, first, count, sum_at(first, count));
      }
      __syncthreads();
      for (StoredRow<T> row{epilogue.output, start, width}; row.start < end; row.start += width) {
        run_steps<T>(epilogue, row);
      }
    }
  }
}

// Calls visit(T{}, std::integral_constant<Form, form>{}).
template <typename Visit>
void with_element_type_and_form(DType dtype, Form form, Visit visit) {
  with_element_type(dtype, "a fused all-reduce", [&](auto element) {
    switch (form) {
      case Form::Flat: return visit(element, std::integral_constant<Form, Form::Flat>{});
      case Form::HeldRows: return visit(element, std::integral_constant<Form, Form::HeldRows>{});
      case Form::StoredRows: return visit(element, std::integral_constant<Form, Form::StoredRows>{});
    }
  });
}

}  // namespace trtc
