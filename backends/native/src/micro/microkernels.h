// The innermost loops, as one table for each instruction set. Everything else is compiled only once.
//
// Only plain structs belong here: isa/dots.cpp says why.
#pragma once

#include <cstdint>

namespace quantkit {

using Index = std::int64_t;

struct DotKernels;

// The constants of the elementwise and pooling kernels; each reads those that it needs.
struct Scalars {
  float x_zero_point, x_multiplier;
  float y_zero_point, y_multiplier;
  float zero_point, low, high;  // The bounds hold before the zero point is added.
  std::int32_t bits;
};

// The part of a pooling window that lies on the input.
struct Patch {
  const std::uint8_t* corner;
  Index rows, row_step, columns, column_step;
  Index channels;
  Index divisor;  // The taps that an average counts, padding included.
};

using MapRow = void(const Scalars&, const void* const* inputs, void* output, Index count);
using PoolPixel = void(const Scalars&, const Patch&, void* output);

struct Microkernels {
  const DotKernels& dot;
  MapRow *add, *add_to_real, *requantize, *quantize, *dequantize, *compare, *copy_bytes, *copy_words;
  PoolPixel *max_pool, *avg_pool, *avg_pool_to_real;
  bool (*all_finite)(const float* values, Index count);
  // Turns three planes of `count` bytes, `plane_size` apart, into pixels.
  void (*weave_three)(const std::uint8_t* planes, Index plane_size, std::uint8_t* pixels, Index count);
};

}  // namespace quantkit
