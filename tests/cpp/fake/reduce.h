// NCCL's arithmetic.
#pragma once

#include <cuda_fp8.h>
#include <nccl.h>

#include <cstring>
#include <type_traits>
#include <vector>

#include "fake/device.h"

namespace fake_gpu {

template <typename Visit>
auto with_element(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclInt8: return visit(int8_t{});
    case ncclUint8: return visit(uint8_t{});
    case ncclInt32: return visit(int32_t{});
    case ncclUint32: return visit(uint32_t{});
    case ncclInt64: return visit(int64_t{});
    case ncclUint64: return visit(uint64_t{});
    case ncclFloat16: return visit(__half{});
    case ncclBfloat16: return visit(__nv_bfloat16{});
    case ncclFloat32: return visit(float{});
    case ncclFloat64: return visit(double{});
    case ncclFloat8e4m3: return visit(__nv_fp8_e4m3{});
    case ncclFloat8e5m2: return visit(__nv_fp8_e5m2{});
    default: violation("an unknown data type");
  }
}

inline size_t width_of(ncclDataType_t type) {
  return with_element(type, [](auto element) { return sizeof element; });
}

// Integers wrap, and their average divides the sum. Floats round after each step, and scale before they sum.
template <typename T>
T reduce_one(ncclRedOp_t op, const std::vector<T>& values) {
  constexpr bool is_integer = std::is_integral_v<T>;
  using Exact = std::conditional_t<is_integer || std::is_same_v<T, double>, T, float>;
  using Wrapping = std::conditional_t<is_integer, uint64_t, Exact>;
  const auto widen = [](T value) { return static_cast<Wrapping>(static_cast<Exact>(value)); };
  const auto scaled = [&](T value) {
    if constexpr (!is_integer) {
      if (op == ncclAvg) return T(widen(value) * widen(T(Exact{1} / values.size())));
    }
    return value;
  };
  T result = scaled(values[0]);
  for (size_t rank = 1; rank < values.size(); ++rank) {
    const T next = scaled(values[rank]);
    const bool is_less = static_cast<Exact>(next) < static_cast<Exact>(result);
    if (op == ncclSum || op == ncclAvg) result = T(widen(result) + widen(next));
    if (op == ncclProd) result = T(widen(result) * widen(next));
    if ((op == ncclMin && is_less) || (op == ncclMax && !is_less)) result = next;
  }
  if constexpr (is_integer) {
    if (op == ncclAvg) result = static_cast<T>(result / static_cast<T>(values.size()));
  }
  return result;
}

inline void reduce(ncclDataType_t type, ncclRedOp_t op, const std::vector<const char*>& inputs, char* output,
                   size_t count) {
  with_element(type, [&](auto element) {
    using T = decltype(element);
    std::vector<T> values(inputs.size());
    for (size_t i = 0; i < count; ++i) {
      for (size_t rank = 0; rank < inputs.size(); ++rank) {
        std::memcpy(static_cast<void*>(&values[rank]), inputs[rank] + i * sizeof(T), sizeof(T));
      }
      const T result = reduce_one(op, values);
      std::memcpy(output + i * sizeof(T), &result, sizeof(T));
    }
  });
}

}  // namespace fake_gpu
