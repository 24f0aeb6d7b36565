// The innermost loops of conv, depthwise and fc, as one table for each instruction set.
//
// Only plain structs belong here: isa/dots.cpp says why.
#pragma once

#include "micro/vectors.h"

namespace quantkit {

using Index = std::int64_t;

// The largest tile of accumulators on any instruction set, in pixels and in vectors of channels.
constexpr int kMaxRows = 6;
constexpr int kMaxVectors = 4;

// kWide is 16 bits. kPartialSums are those of one byte of a 16-bit input, in whole vectors.
enum class Stored : std::uint8_t { kNothing, kBytes, kWide, kFloats, kSums, kPartialSums };

// The activation x * clamp(0.5 + t * P(t * t), 0, 1), where t is x clamped to the limit.
struct Curve {
  static constexpr int kMaxTerms = 12;

  int terms;  // 0 if there is no activation.
  float limit;
  float coefficients[kMaxTerms];  // Of P, the highest power first.
};

// The way from accumulators to stored values: docs/numerics.md gives the rule.
struct Epilogue {
  Stored residual, output;
  bool clips;         // False where saturating does the same as `low` and `high`.
  bool in_registers;  // A quantized output, no residual but of bytes, and no GELU: usual with short sums.
  float residual_multiplier;
  std::int32_t residual_zero_point;
  std::int32_t zero_point;
  float low, high;  // Before the zero point is added.
  Curve curve;
};

// The constants of a few vectors of output channels, in the order in which they are read.
struct Panel {
  const std::int32_t* bias;
  const float *multipliers, *gains, *shifts;
  const std::int8_t* weights;  // [quad][channel][4]
  // What the dot product could not take exactly in one pass: more weights for some of the quads.
  const std::int8_t* extra_weights;
  const std::int32_t* extra_quads;
  const std::int32_t* extras_before_tap;  // Null if there are none.
  int extras;
  int channels;
  // Null, unless the quads are reordered so that those with flips come last. See layers/flips.h.
  const std::int32_t* offsets;  // Of each quad in the input.
  const std::uint8_t* flips;    // A vector for each of the last quads, to XOR the input with.
  Index plain_quads;
};

// Where a panel's results go: its first channel at pixel 0.
struct Destination {
  std::uint8_t* output;
  const std::uint8_t* residual;  // Null if there is none. It may be the output itself.
  Index channels_per_pixel;
  // Null, or in dynamic mode a factor for each pixel, and then a bias for each channel.
  const float *row_factors, *row_bias;
};

struct PanelTask {
  Panel panel;
  Destination destination;
  Epilogue epilogue;
};

// Taps of a window that follow each other in the input and in the weights alike.
struct Span {
  std::int32_t first_tap, end_tap;
  std::int32_t pixel_offset;  // From the window's corner.
  std::uint32_t padded_rows;  // A bit for each row of the tile that finds padding here.
};

// Output pixels that are computed together.
struct Tile {
  std::int32_t rows;
  std::int32_t first_span, end_span;
  std::int32_t corners[kMaxRows];  // The input pixel at the corner of each window, even if it is outside.
  std::int32_t pixels[kMaxRows];
};

struct ConvTask : PanelTask {
  const std::uint8_t* input;
  // Null, or for `pointwise` the high bytes of a 16-bit input whose sums fit int32, and what those sums lack.
  const std::uint8_t* high_input = nullptr;
  const std::int32_t* high_bias;
  Index bytes_per_pixel;
  Index quads_per_tap;
  const Span* spans;
  const std::uint8_t* padding;  // Zero points, enough for any span.
  std::uintptr_t prefetch;      // Moves on by `prefetch_step` bytes for each quad.
  Index prefetch_step;
};

// What `interleave_wide` subtracts from each input.
constexpr int kWideOffset = 1 << 15;

struct DepthwiseTask : PanelTask {
  const std::uint8_t* bands;
  Index quads;
  Index source_step;    // In a band, from one output pixel to the next.
  Index sliding_width;  // That of the window, if it has no gaps and moves by one pixel; otherwise 0.
  bool wide;            // The input has 16 bits, and a band two rows of them.
  // The bias over 2^16. Null unless it can take the sums past int32.
  const std::int32_t* upper_bias;
};

// The partial sums of a few pixels, from the low and the high bytes of their input.
struct ByteSums {
  const std::int32_t *low, *high;
  const std::int32_t* high_bias;  // What `high` lacks, for each channel of the panel.
  bool fit_int32;                 // Whether the whole sums do.
  Index rows, first_pixel;
  const std::int32_t* pixels;  // Null if the rows are those from `first_pixel` on.
};

// Rows of bytes to copy, each made of a few runs.
struct Runs {
  const std::uint8_t* from;
  std::uint8_t* to;
  Index size;
  Index rows, from_row_step, to_row_step;
  Index runs, from_run_step, to_run_step;
};

// `copy_loosely` reads and writes up to this many bytes past the end of each run.
constexpr Index kCopySlack = 32;

struct DotKernels {
  int lanes, rows, vectors;
  bool pairs_saturate;  // Two neighbouring products are summed in 16 bits.
  int input_offset;     // What the dot product subtracts from each input byte.
  int band_rows;        // The input rows that one lane of a depthwise conv holds: 4 bytes, or 2 of 16 bits.

  // The next three are indexed by [rows - 1][vectors - 1].
  void (*conv[kMaxRows][kMaxVectors])(ConvTask&, const Tile&);
  // For outputs that each read one row of the input, the one of their own number.
  void (*pointwise[kMaxRows][kMaxVectors])(ConvTask&, Index first_pixel, Index tiles);
  // For part of one output row, from `column` pixels after `first_pixel`. For each quad of the panel,
  // `sources` says where in the bands `first_pixel` finds what it multiplies that quad by.
  void (*depthwise[kMaxRows][kMaxVectors])(const DepthwiseTask&, const Index* sources, Index first_pixel,
                                           Index column, Index tiles);

  // Makes a quad of each channel of four rows, for `pixels` pixels. Indexed by [vectors - 1].
  void (*interleave[kMaxVectors])(const std::uint8_t* const* rows, Index bytes_per_pixel, int channels,
                                  Index pixels, std::uint8_t* quads);

  // The same for two rows of 16 bits, which it makes signed.
  void (*interleave_wide[kMaxVectors])(const std::uint8_t* const* rows, Index bytes_per_pixel, int channels,
                                       Index pixels, std::uint8_t* pairs);

  // Adds up partial sums, and stores the results. Indexed by [vectors - 1].
  void (*join_bytes[kMaxVectors])(const PanelTask&, const ByteSums&);

  void (*copy_loosely)(const Runs&);

  // Does nothing but dot products, and returns how many multiplications: the benchmark's measure of peak.
  Index (*spin)(Index rounds);
};

}  // namespace quantkit
