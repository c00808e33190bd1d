#include "core/collective.h"

#include <algorithm>
#include <array>
#include <limits>
#include <numeric>

#include "core/error.h"

namespace trtc {
namespace {

// In the order of each enum.
constexpr auto names(Kind) {
  return std::array{"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "exchange"};
}
constexpr auto names(Reduction) { return std::array{"none", "sum", "avg", "min", "max", "product"}; }
constexpr auto names(Strategy) { return std::array{"direct", "symmetric", "copy_engine", "fused"}; }
constexpr auto names(Route) { return std::array{"nccl", "window", "one_shot", "two_shot"}; }
constexpr auto names(StepKind) { return std::array{"bias", "residual", "keep", "rms_norm", "layer_norm"}; }
constexpr auto names(Phase) { return std::array{"whole", "start", "wait"}; }
constexpr auto names(DType) {
  return std::array{"bool",    "int8",     "uint8",   "int32",   "uint32",        "int64",      "uint64",
                    "float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"};
}

template <typename Range>
std::string join(const Range& values) {
  std::string text;
  for (const auto& value : values) text += concat(text.empty() ? "" : ", ", value);
  return text;
}

int64_t total(const std::vector<int64_t>& splits) { return std::accumulate(splits.begin(), splits.end(), int64_t{0}); }

bool takes_all_rows(const std::vector<int64_t>& splits) {
  return std::find(splits.begin(), splits.end(), kAllRows) != splits.end();
}

void validate_splits(const std::vector<int64_t>& splits, int32_t group_size) {
  if (splits.size() != static_cast<size_t>(group_size)) {
    fail("splits need one entry for each of ", group_size, " ranks, not ", splits.size());
  }
  if (takes_all_rows(splits) && std::count(splits.begin(), splits.end(), 0) == group_size - 1) return;
  for (int64_t rows : splits) {
    if (rows < 0 || rows > std::numeric_limits<int64_t>::max() / group_size) fail("split ", rows, " is out of range");
  }
}

}  // namespace

template <typename Enum>
std::string_view name_of(Enum value) {
  return names(value)[static_cast<size_t>(value)];
}

template <typename Enum>
Enum parse(std::string_view name) {
  constexpr auto known = names(Enum{});
  const auto found = std::find(known.begin(), known.end(), name);
  if (found == known.end()) fail("'", name, "' is not one of ", join(known));
  return static_cast<Enum>(found - known.begin());
}

#define TRTC_NAMED(Enum)                   \
  template std::string_view name_of(Enum); \
  template Enum parse(std::string_view)
TRTC_NAMED(Kind);
TRTC_NAMED(Reduction);
TRTC_NAMED(Strategy);
TRTC_NAMED(Route);
TRTC_NAMED(StepKind);
TRTC_NAMED(Phase);
TRTC_NAMED(DType);

size_t size_of(DType dtype) {
  static constexpr std::array<size_t, names(DType{}).size()> sizes{1, 1, 1, 4, 4, 8, 8, 2, 2, 4, 8, 1, 1};
  return sizes[static_cast<size_t>(dtype)];
}

std::string describe(const Ranks& ranks) { return concat("group [", join(ranks), "]"); }

std::string describe(const Activity& activity) {
  return concat(activity.name, activity.serial < 0 ? "" : concat(" #", activity.serial),
                activity.ranks ? " on " + describe(*activity.ranks) : "");
}

void validate_membership(const Ranks& ranks, int32_t position) {
  Ranks sorted = ranks;
  std::sort(sorted.begin(), sorted.end());
  if (sorted.empty() || sorted.front() < 0 || std::adjacent_find(sorted.begin(), sorted.end()) != sorted.end()) {
    fail("ranks must be distinct, not negative, and at least one; got ", describe(ranks));
  }
  if (position < 0 || static_cast<size_t>(position) >= ranks.size()) {
    fail("position ", position, " is outside ", describe(ranks));
  }
}

RowRule Collective::row_rule() const {
  switch (kind) {
    case Kind::AllGather: return {true, false, size()};
    case Kind::ReduceScatter: return {true, true, 1, size()};
    case Kind::AllToAll:
      if (recv_splits.empty() || takes_all_rows(recv_splits)) return {true, true};
      return {true, true, 1, 1, total(recv_splits)};
    case Kind::AllReduce:
    case Kind::Broadcast:
    case Kind::Reduce:
    case Kind::Exchange: break;
  }
  return {};
}

void Collective::validate() const {
  validate_membership(ranks, position);
  if (reduces() == (reduction == Reduction::None)) {
    fail("reduction '", name_of(reduction), "' does not suit ", name_of(kind));
  }
  const bool has_root = kind == Kind::Broadcast || kind == Kind::Reduce;
  if (root < 0 || root >= (has_root ? size() : 1)) fail("root ", root, " is out of range");
  if (!send_splits.empty() || !recv_splits.empty()) {
    if (kind != Kind::AllToAll) fail(name_of(kind), " takes no splits");
    validate_splits(send_splits, size());
    validate_splits(recv_splits, size());
    if (send_splits[position] != recv_splits[position]) fail("the splits of this rank to itself differ");
  }
  if ((kind == Kind::Exchange) == (sends_to.empty() && receives_from.empty())) {
    fail(name_of(kind), kind == Kind::Exchange ? " needs" : " takes no", " peers");
  }
  for (size_t i = 0; i < sends_to.size() + receives_from.size(); ++i) {
    if (peer_of(i) < 0 || peer_of(i) >= size() || peer_of(i) == position) fail("peer ", peer_of(i), " is out of range");
  }

  const bool sums = reduction == Reduction::Sum;
  const bool copies = kind == Kind::AllGather || (kind == Kind::AllToAll && send_splits.empty()) ||
                      (kind == Kind::ReduceScatter && (sums || reduction == Reduction::Avg));
  const bool can_fuse = kind == Kind::AllReduce && sums && phase == Phase::Whole;
  if (!epilogue.empty() && !can_fuse) fail("only a whole all-reduce that sums takes an epilogue");
  if ((strategy == Strategy::Symmetric && (!sums || has_root || phase != Phase::Whole)) ||
      (strategy == Strategy::CopyEngine && !copies) || (strategy == Strategy::Fused && !can_fuse)) {
    fail("strategy '", name_of(strategy), "' does not suit this ", name_of(kind));
  }
  const bool staged = phase != Phase::Whole || strategy != Strategy::Direct;
  if (staged ? slot < 0 : slot != -1) fail("slot ", slot, " is out of range");
  if (staging_bytes < 0) fail("staging_bytes ", staging_bytes, " is out of range");
  if (serial < -1) fail("serial ", serial, " is out of range");
}

void Collective::validate(const Operand& operand) const {
  if (operand.rows < 0 || operand.row_elements < 0) fail("a tensor has a negative size");
  const bool splits_evenly = row_rule().splits_input && send_splits.empty();
  if (splits_evenly && operand.rows % size() != 0) {
    fail("dimension 0 has size ", operand.rows, ", which ", size(), " ranks do not divide");
  }
  if (!send_splits.empty() && !takes_all_rows(send_splits) && total(send_splits) != operand.rows) {
    fail("dimension 0 has size ", operand.rows, ", but the splits add up to ", total(send_splits));
  }
  if (operand.dtype == DType::Bool && reduction == Reduction::Avg) fail("bool has no average");
}

}  // namespace trtc
