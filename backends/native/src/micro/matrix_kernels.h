// The loops that a matrix unit replaces, as one table for each instruction set that has one.
//
// Only plain structs belong here: isa/dots.cpp says why.
#pragma once

#include "micro/dot_kernels.h"
#include "micro/microkernels.h"

namespace quantkit {

// Evenly spaced rows of bytes, and the weights to multiply them by. A step takes one vector of each row.
struct MatrixBlock {
  const std::uint8_t* input;
  Index pitch;
  Index steps;
  const std::int8_t* weights;
  Index rows;  // The unit reads whole tiles of them.
};

// Some pixels against some panels of equal width.
struct MatrixTask {
  MatrixBlock all;           // Its `rows` are those that may be read, and the panels have the weights.
  const Index* offsets;      // Of each step in a row.
  const std::int32_t* rows;  // That of each pixel, in rising order.
  Index pixels;
  const PanelTask* panels;
  Index panel_count;
  std::uintptr_t prefetch;  // Moves on by `prefetch_size` bytes during each panel.
  Index prefetch_size;
};

struct MatrixKernels {
  int rows;     // Of a block.
  int speedup;  // Over the dot products.

  // Other libraries on a thread set the unit up in their own ways, so `conv` belongs between these two.
  void (*acquire)();
  void (*release)();
  // Turns packed weights into the order that the unit reads.
  void (*arrange)(std::uint8_t* weights, Index steps, int vectors);
  void (*copy_loosely)(const Runs&);
  // Indexed by [vectors - 1].
  void (*conv[kMaxVectors])(const MatrixTask&);
  void (*byte_product)(const ProductTask&);
  Index (*spin)(Index rounds);  // As in DotKernels.
};

}  // namespace quantkit
