// Instantiates the microkernels of conv, depthwise and fc for one instruction set.
#pragma once

#include "micro/conv.h"
#include "micro/depthwise.h"
#include "micro/wide.h"

namespace quantkit {

template <class Isa>
Index spin(Index rounds) {
  using Ints = typename Isa::Ints;
  using Tile = Accumulators<Isa, Isa::kRows, Isa::kVectors>;
  // Volatile, so that the compiler can neither merge the sums nor drop them.
  volatile Ints opaque = Ints{} + 0x1B2D3547;
  Ints sums[Isa::kRows][Isa::kVectors];
  Tile::each([&](int row, int v) { sums[row][v] = opaque; });
  for (Index round = 0; round < rounds; ++round) {
    const Ints input = opaque;
    Tile::each([&](int row, int v) { Isa::dot(sums[row][v], input, input); });
  }
  Tile::each([&](int row, int v) { opaque = sums[row][v]; });
  return rounds * sizeof sums;
}

template <class Isa, int Rows = Isa::kRows, int Vectors = Isa::kVectors>
constexpr void add_tiles(DotKernels& dot) {
  dot.conv[Rows - 1][Vectors - 1] = conv_tile<Isa, Rows, Vectors>;
  dot.pointwise[Rows - 1][Vectors - 1] = pointwise_tiles<Isa, Rows, Vectors>;
  dot.depthwise[Rows - 1][Vectors - 1] = depthwise_tiles<Isa, Rows, Vectors>;
  dot.interleave[Vectors - 1] = interleave_rows<Isa, Vectors>;
  dot.interleave_wide[Vectors - 1] = interleave_wide<Isa, Vectors>;
  dot.join_bytes[Vectors - 1] = join_bytes<Isa, Vectors>;
  if constexpr (Rows > 1) {
    add_tiles<Isa, Rows - 1, Vectors>(dot);
  } else if constexpr (Vectors > 1) {
    add_tiles<Isa, Isa::kRows, Vectors - 1>(dot);
  }
}

template <class Isa>
constexpr DotKernels dot_kernels() {
  DotKernels dot{};
  dot.lanes = Isa::kLanes;
  dot.rows = Isa::kRows;
  dot.vectors = Isa::kVectors;
  dot.pairs_saturate = Isa::kPairsSaturate;
  dot.band_rows = kBandRows<Isa>;
  dot.input_offset = Isa::kInputOffset;
  dot.copy_loosely = copy_loosely<Isa>;
  dot.spin = spin<Isa>;
  add_tiles<Isa>(dot);
  return dot;
}

}  // namespace quantkit
