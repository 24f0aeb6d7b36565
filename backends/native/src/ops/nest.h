// Loops over the leading axes that a step's operands share, whatever their strides.
#pragma once

#include <algorithm>
#include <array>

#include "kernel.h"

namespace quantkit {

// In bytes, for each operand.
using Offsets = std::array<Index, kMaxOperands>;

struct Loop {
  Index size = 1;
  Offsets strides{};
};

class Nest {
 public:
  // As few loops as cover the first `axes` axes, in the order in which operand `leader` lies in memory.
  Nest(const Operands&, Index axes, int leader = 0);

  // The innermost first.
  const std::vector<Loop>& loops() const { return loops_; }

  // Removes a loop, for the caller to run. If there is no such loop, gives one that turns once.
  Loop take(std::size_t index = 0);

  Index turns() const;
  Offsets offsets(Index turn) const;

 private:
  std::vector<Loop> loops_;
};

inline bool have_one_rank(const Operands& operands) {
  return std::ranges::all_of(operands, [&](const View& view) { return view.rank() == operands[0].rank(); });
}

// Whether the last axis holds items of this size, side by side.
inline bool has_contiguous_rows(const View& view, Index item_size) {
  return view.item_size == item_size && (view.shape.back() == 1 || view.strides.back() == item_size);
}

// How many items to cut `parts` into, so that each has at least `item_work` of the `work`.
Index item_count(Index parts, Index work, Index item_work);

}  // namespace quantkit
