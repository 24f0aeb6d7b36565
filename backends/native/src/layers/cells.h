// How a conv's input is laid out for a matrix unit, which reads only evenly spaced rows of whole vectors.
//
// The input is copied into a grid of cells, one for each output pixel and a few more along two edges. A
// window is then the same parts of a few neighbouring cells, wherever it lies. Along each axis a cell holds
// either a whole window, as in im2col, or only one stride, so that no pixel is copied twice.
#pragma once

#include "layers/layer.h"

namespace quantkit {

class Cells {
 public:
  // The layout that takes the least time, for vectors of `line` bytes.
  static Cells best(const Layer&, Index line, int speedup);

  // Whether dot products, which need no copy and no whole vectors, would take longer.
  bool beat_dot_products() const { return cost_ < dot_cost_; }

  // The window whose outputs are the cells of this one.
  Window grid(const Window&) const;
  // The bytes from a window's first cell to each of the vectors that hold it.
  std::vector<Index> offsets(const Window& grid) const;
  // The cells from a window's first to its last.
  Index reach(const Window& grid) const { return (y_.reach - 1) * grid.x.out + x_.reach - 1; }

  Index steps() const { return std::ssize(steps_); }

  Index pitch;                // From one cell to the next.
  bool in_place;              // Whether pixels that need no padding had better serve as the cells themselves.
  std::vector<Index> places;  // Of each tap's channels among the bytes that the steps read.

 private:
  struct Fold {
    Fold(Slide, bool whole);

    Slide cell;
    Index reach;  // The cells that a window meets.
    // The cell in which a tap falls, and its place there.
    std::vector<std::pair<Index, Index>> taps;
  };

  struct Step {
    Index y, x, vector;

    auto operator<=>(const Step&) const = default;
  };

  Cells(const Layer&, Index line, int speedup, bool whole_y, bool whole_x);

  Fold y_, x_;
  Index line_;
  std::vector<Step> steps_;
  double cost_, dot_cost_;
};

}  // namespace quantkit
