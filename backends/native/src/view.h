// Where a tensor lies, stated before any memory exists.
#pragma once

#include <vector>

#include "common.h"

namespace quantkit {

struct View {
  Index buffer;  // 0 is the arena; the arrays given to a run follow.
  Index offset;  // In bytes, like the strides.
  Index item_size;
  std::vector<Index> shape, strides;

  Index rank() const { return static_cast<Index>(shape.size()); }

  // The bytes of its buffer that the view can touch.
  Range extent() const {
    require(shape.size() == strides.size() && item_size > 0, "a view is malformed");
    Range bytes{offset, checked_sum(offset, item_size)};
    for (Index axis = 0; axis < rank(); ++axis) {
      require(shape[axis] > 0, "a tensor is empty");
      Index& side = strides[axis] < 0 ? bytes.begin : bytes.end;
      side = checked_sum(side, checked_product(shape[axis] - 1, strides[axis]));
    }
    return bytes;
  }

  // Whether this is exactly a row-major array of the given shape and item size.
  bool is_dense(const std::vector<Index>& expected, Index expected_item_size) const {
    if (shape != expected || item_size != expected_item_size) return false;
    Index stride = item_size;
    for (Index axis = rank() - 1; axis >= 0; --axis) {
      if (shape[axis] > 1 && strides[axis] != stride) return false;
      stride = checked_product(stride, shape[axis]);
    }
    return true;
  }
};

}  // namespace quantkit
