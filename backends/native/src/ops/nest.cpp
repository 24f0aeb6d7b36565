#include "ops/nest.h"

#include <algorithm>

namespace quantkit {

Nest::Nest(const Operands& operands, Index axes, int leader) {
  std::vector<Loop> sorted;
  for (Index axis = 0; axis < axes; ++axis) {
    Loop loop{operands[0].shape[axis]};
    for (std::size_t i = 0; i < operands.size(); ++i) {
      require(operands[i].rank() >= axes && operands[i].shape[axis] == loop.size,
              "the shapes of the operands do not match");
      loop.strides[i] = operands[i].strides[axis];
    }
    const auto outer = [&](const Loop& other) {
      return std::abs(other.strides[leader]) >= std::abs(loop.strides[leader]);
    };
    if (loop.size > 1) sorted.insert(std::ranges::find_if(sorted, outer), loop);
  }
  for (const Loop& loop : sorted) {
    bool continues = !loops_.empty();
    for (int i = 0; continues && i < kMaxOperands; ++i) {
      continues = loop.strides[i] == checked_product(loops_.back().strides[i], loops_.back().size);
    }
    if (continues) {
      loops_.back().size = checked_product(loops_.back().size, loop.size);
    } else {
      loops_.push_back(loop);
    }
  }
}

Loop Nest::take(std::size_t index) {
  if (index >= loops_.size()) return {};
  const Loop loop = loops_[index];
  loops_.erase(loops_.begin() + index);
  return loop;
}

Index Nest::turns() const {
  Index turns = 1;
  for (const Loop& loop : loops_) turns = checked_product(turns, loop.size);
  return turns;
}

Offsets Nest::offsets(Index turn) const {
  Offsets offsets{};
  for (const Loop& loop : loops_) {
    for (int i = 0; i < kMaxOperands; ++i) offsets[i] += turn % loop.size * loop.strides[i];
    turn /= loop.size;
  }
  return offsets;
}

Index item_count(Index parts, Index work, Index item_work) {
  return std::clamp<Index>(work / item_work, 1, std::min<Index>(parts, 1 << 16));
}

}  // namespace quantkit
