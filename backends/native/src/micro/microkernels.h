// The innermost loops, as one table for each instruction set. Everything else is compiled only once.
//
// Only plain structs belong here: isa/dots.cpp says why.
#pragma once

#include <cstdint>

namespace quantkit {

using Index = std::int64_t;
using Byte = std::uint8_t;
using Wide = std::uint16_t;

struct DotKernels;
struct MatrixKernels;
namespace winograd {
struct Kernels;
}
namespace blocks {
struct Kernels;
}

// How a real result is stored. The bounds hold before the zero point is added.
struct Storing {
  float zero_point, low, high;
};

// The constants of the elementwise, pooling and resizing kernels; each reads those that it needs.
struct Scalars {
  float x_zero_point, x_multiplier;
  float y_zero_point, y_multiplier;
  Storing out;
  std::int32_t bits;
  const void* table;
};

// An activation's table: its limit, and then this many coefficients, the highest power first.
constexpr int kGateTerms = 9;

// Two axes of a tensor. The steps are in bytes.
template <class Item>
struct Grid {
  Item* data;
  Index row_step, column_step;
};

// An input of an elementwise function. One of floats may be a single value that repeats.
struct Source {
  const void* data;
  bool repeats;
  bool wide;  // Whether integers have 16 bits.
};

// The part of a pooling window that lies on the input, for `pixels` neighbours that all see the same part.
// The steps are in elements.
struct Patch {
  const void* corner;
  Index rows, row_step, columns, column_step;
  Index pixels, pixel_step;
  Index channels, pitch;  // Those to do, and those of a whole pixel.
  Index divisor;          // The taps that an average counts, padding included.
};

// Rows of `width` floats, each of which is treated on its own.
struct RowTask {
  Grid<Byte> out;
  Grid<const Byte> x, mask;  // `mask.data` is null if there is none.
  Index rows, width;
  const float *gain, *shift;
  float constant;   // The steps in 1 of a softmax or a quantized row, or a norm's epsilon.
  bool normalizes;  // Whether a softmax divides by its sum.
  Storing storing;
  // If not null, gets a number for each row: 1 / sum from a softmax that does not divide, or the largest
  // magnitude of a row that is quantized by it.
  float* row_factors;
  // In dynamic attention, for each key: the factor of its scores, and that of its probabilities.
  const float *key_factors, *value_factors;
  float* scratch;  // kRowsAtOnce rows, each rounded up to whole cache lines.
};

// What counts as the largest magnitude of zeros, as in backends/operators/attention.py.
constexpr float kLeastMagnitude = 0x1p-100f;

// The rows of a softmax or norm that are under way together, so that their waits overlap.
constexpr int kRowsAtOnce = 4;

// out = x @ y. The rows of `out` and of `x` are contiguous, and either the rows or the columns of `y`.
struct ProductTask {
  Grid<Byte> out;
  Grid<const Byte> x, y;
  Index rows, depth, columns;
  std::int32_t x_zero_point, y_zero_point;
  float multiplier;
  const float* row_factors;  // If not null, each row is multiplied by its own, after `multiplier`.
  Storing storing;
  Index output_size;
  bool clips;
  bool keeps_sums;  // The output is the int32 sums instead, in whole vectors.
  // Scratch: the rows of `x`, `pitch` bytes apart; a term for each; and one panel of `y`.
  Byte* staged;
  Index pitch;
  std::uint32_t* row_terms;
  Byte* panel;
};

// The largest tile of a matrix product, and the most bytes that its panel takes for each byte of `pitch`.
constexpr int kProductRows = 4, kProductColumns = 64;
constexpr int kPanelLines = 2 * kProductColumns;
// A matrix unit reads whole tiles, which have at most this many rows.
constexpr int kMaxBlockRows = 16;

// sums += shares @ values, one fma after another. `sums` is dense, and `value_step` is in bytes.
struct MixTask {
  float* sums;
  const float* shares;
  Index share_pitch;
  const Byte* values;
  Index value_step;
  Index rows, depth, columns;
};

// One output row of a resize, whose pixel i lies `weight[i]` of the way from pixel `low[i]` to `high[i]`.
struct Line {
  const std::int32_t *low, *high;
  const float* weight;
  Index pixels, channels;
};

using MapRow = void(const Scalars&, const Source* inputs, void* output, Index count);
using Move = void(Grid<const Byte> from, Grid<Byte> to, Index rows, Index columns);
using PoolRun = void(const Scalars&, const Patch&, void* output);
using RowFunction = void(const RowTask&);

// What differs between items of 1, 2 and 4 bytes: 8 bits, 16 bits, and floats.
template <class Function>
struct BySize {
  Function *bytes, *wide, *real;

  constexpr Function* operator[](Index size) const { return size == 1 ? bytes : size == 2 ? wide : real; }
};

// In the order of BINARY and UNARY in backends/operators/float_ops.py.
constexpr int kBinaryFunctions = 6, kUnaryFunctions = 3;
// Likewise of ACTIVATIONS.
constexpr int kActivations = 8;

struct Microkernels {
  const DotKernels& dot;
  const winograd::Kernels& winograd;
  const blocks::Kernels* blocks;
  const MatrixKernels* matrix;  // Null without a matrix unit.

  // A BySize goes by the output. A pair goes by whether an input has 16 bits.
  BySize<MapRow> add[2], mul[2], lookup[2], requantize[2], quantize, gate, blend, flip;
  MapRow *dequantize[2], *compare[2], *quantize_product;
  MapRow* arithmetic[kBinaryFunctions + kUnaryFunctions];
  bool (*all_finite)(const float* values, Index count);

  BySize<Move> move;
  // From rows of 16 bits to rows of their low bytes, and the same for the high ones `plane_step` further on.
  void (*split_bytes)(Grid<const Byte> from, Grid<Byte> to, Index plane_step, Index rows, Index columns);

  BySize<PoolRun> max_pool, avg_pool[2];

  void (*pick_pixels)(const Line&, const Byte* from, Byte* to);
  void (*stretch_pixels[2])(const Line&, const void* from, float zero_point, float* to);

  BySize<RowFunction> softmax;
  RowFunction *layer_norm, *rms_norm, *row_minimum, *row_maximum, *row_magnitude, *quantize_rows;

  MapRow* activation[kActivations];
  // Writes each channel's sum, and then each channel's sum of squares.
  void (*moments)(const float* x, Index pixels, Index channels, double* sums);
  MapRow* normalize[2];  // To bytes, and to floats.

  void (*byte_product)(const ProductTask&);
  void (*float_product)(const ProductTask&);
  // Each part is the sums of one byte of `x` with one of `y`, the lowest first, in rows of kProductColumns.
  void (*join_products)(const ProductTask&, const std::int32_t* sums, Index part_step, int parts);
  void (*mix)(const MixTask&);
};

}  // namespace quantkit
