// What a collective is, apart from any data or communicator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/epilogue.h"
#include "core/export.h"

namespace trtc {

enum class Kind { AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Exchange };
enum class Reduction { None, Sum, Avg, Min, Max, Product };
enum class Strategy { Direct, Symmetric, CopyEngine, Fused };
// The way that one call really took. A strategy falls back to Nccl for want of a window, or by its size rule.
enum class Route { Nccl, Window, OneShot, TwoShot };
// A collective runs whole on the caller's stream, or as a start and a wait around a side stream.
enum class Phase { Whole, Start, Wait };
enum class DType {
  Bool,
  Int8,
  UInt8,
  Int32,
  UInt32,
  Int64,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Float8E4M3,
  Float8E5M2
};

// The names are those of the Python ops and of torch's dtypes. Engines store them, so they never change.
template <typename Enum>
TRTC_EXPORT std::string_view name_of(Enum value);
template <typename Enum>
TRTC_EXPORT Enum parse(std::string_view name);

TRTC_EXPORT size_t size_of(DType dtype);

// Global ranks in the group's own order.
using Ranks = std::vector<int32_t>;
TRTC_EXPORT std::string describe(const Ranks& ranks);
void validate_membership(const Ranks& ranks, int32_t position);

// A split of as many rows as the input has, however many that is. The other splits of its list are then 0.
constexpr int64_t kAllRows = -2;

// One tensor that travels, contiguous. A 0-d tensor is one row of one element.
struct Operand {
  const void* input = nullptr;
  void* output = nullptr;
  DType dtype = DType::UInt8;
  int64_t rows = 0;
  int64_t row_elements = 0;
  // The last dimension, along which an epilogue works. Rows above are along the first.
  int64_t width = 1;
  // In an exchange, the position of its other end in the communicator. The launcher fills it in.
  int32_t peer = -1;

  size_t elements() const { return static_cast<size_t>(rows) * static_cast<size_t>(row_elements); }
  size_t row_bytes() const { return static_cast<size_t>(row_elements) * size_of(dtype); }
  size_t input_bytes() const { return elements() * size_of(dtype); }
};

// A result's size in dimension 0, from its input's. It is data, so that TensorRT's symbolic shapes can follow it too.
struct RowRule {
  // If not, the result has its input's shape, even a 0-d one.
  bool applies = false;
  // Whether the input is cut into a piece for each rank.
  bool splits_input = false;
  int64_t times = 1;
  int64_t divided_by = 1;
  std::optional<int64_t> fixed = {};
};

struct TRTC_EXPORT Collective {
  Kind kind = Kind::AllReduce;
  Ranks ranks;
  int32_t position = 0;
  Reduction reduction = Reduction::None;
  int32_t root = 0;
  // Rows for each peer of an all-to-all; both empty for an even one.
  std::vector<int64_t> send_splits;
  std::vector<int64_t> recv_splits;
  Phase phase = Phase::Whole;
  Strategy strategy = Strategy::Direct;
  // The staging buffer in the caller's reservation, or -1, and how much of it this collective may use.
  int32_t slot = -1;
  int64_t staging_bytes = 0;
  // Its index in the program, for messages; -1 if unknown.
  int32_t serial = -1;
  // This rank's own business: its peers may have another, or none.
  Epilogue epilogue = {};
  // The line of the model that issues it, such as "model.py:12", for profilers; empty if unknown.
  std::string source = {};
  // Of an exchange, whose ranks are this one and its peers: the other end of each tensor, as a position. The tensors to
  // send come first. The others stand only for the type and shape of what is received.
  std::vector<int32_t> sends_to = {};
  std::vector<int32_t> receives_from = {};

  int32_t size() const { return static_cast<int32_t>(ranks.size()); }
  bool reduces() const { return kind == Kind::AllReduce || kind == Kind::ReduceScatter || kind == Kind::Reduce; }
  bool has_input(size_t tensor) const { return kind != Kind::Exchange || tensor < sends_to.size(); }
  int32_t peer_of(size_t tensor) const {
    return has_input(tensor) ? sends_to[tensor] : receives_from[tensor - sends_to.size()];
  }

  // The result rule. A start has no results. Any other call has one for each tensor that does not only leave, and then
  // one for each value that its epilogue keeps. A result has the type and shape of its source, apart from its rows.
  size_t only_leaving(size_t tensors) const {
    return kind == Kind::Reduce && position != root ? tensors : sends_to.size();
  }
  size_t result_count(size_t tensors) const {
    return phase == Phase::Start ? 0 : tensors - only_leaving(tensors) + epilogue.kept_count();
  }
  size_t source_of(size_t result, size_t tensors) const {
    const size_t tensor = only_leaving(tensors) + result;
    return tensor < tensors ? tensor : 0;
  }
  RowRule row_rule() const;
  int64_t output_rows(int64_t input_rows) const {
    const RowRule rule = row_rule();
    return rule.fixed.value_or(input_rows * rule.times / rule.divided_by);
  }
  size_t output_bytes(const Operand& operand) const {
    return static_cast<size_t>(output_rows(operand.rows)) * operand.row_bytes();
  }

  // Both throw Error.
  void validate() const;
  void validate(const Operand& operand) const;
};

// Something that ranks wait for, as messages name it.
struct Activity {
  std::string_view name;
  const Ranks* ranks = nullptr;
  int32_t serial = -1;
};
std::string describe(const Activity& activity);

}  // namespace trtc
