// What the driver of `block_fc` and its microkernels share. Only plain structs belong here.
#pragma once

#include "micro/microkernels.h"

namespace quantkit::blocks {

// The most features of a row that are quantized with one scale, and the most rows of a task.
constexpr int kGroup = 32, kMaxRows = 64;

// A scale that was a float16 is stored in 16 bits: the sign of scale / kShortScaleUnit, and the 15 bits of it
// that this mask keeps. Unlike a float16, that is never subnormal, and any CPU widens it with shifts.
constexpr std::uint32_t kShortScaleBits = 0x8FFFE000;
constexpr float kShortScaleUnit = 0x1p102f;

// The features of one group.
struct Span {
  std::int32_t first, count, starts_block;
};

// One group of one row. `values` are int8, `sum` is theirs, and a dot product with them begins at `start`.
struct Group {
  Byte values[kGroup];
  float step, sum;
  std::int32_t start;
};

// `out` is [group][row]. `weight_zero` is what `start` takes off every weight.
struct QuantizeTask {
  const Byte* x;
  Index row_step, rows;
  const Span* spans;
  Index groups;
  std::int32_t weight_zero;
  Group* out;
};

// A panel is read once, from its start to its end. Each block has a header, of its scales and any zero
// points, and then the unsigned weights of its groups as [quad][filter][4]. With 4 bits, the second half of a
// group lies in the high bits of the first. A matrix unit reads up to kMaxRows groups past `inputs`.
struct PanelTask {
  const Group* inputs;
  Index rows;
  const Span* spans;
  Index groups;
  const Byte* panel;
  Index header_size;
  bool short_scales;
  float* out;
  Index pitch, filters;
};

struct Kernels {
  Index panel_width;
  void (*quantize)(const QuantizeTask&);
  void (*multiply[2][2])(const PanelTask&);  // By whether weights have 8 bits, and zero points of their own.
};

}  // namespace quantkit::blocks
