// Instantiates every microkernel for one instruction set.
#pragma once

#include "micro/conv.h"
#include "micro/depthwise.h"
#include "micro/elementwise.h"
#include "micro/pool.h"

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
  dot.depthwise[Rows - 1][Vectors - 1] = depthwise_tiles<Isa, Rows, Vectors>;
  dot.interleave[Vectors - 1] = interleave_rows<Isa, Vectors>;
  if constexpr (Rows > 1) {
    add_tiles<Isa, Rows - 1, Vectors>(dot);
  } else if constexpr (Vectors > 1) {
    add_tiles<Isa, Isa::kRows, Vectors - 1>(dot);
  }
}

template <class Isa>
constexpr Microkernels microkernels() {
  using E = Elementwise<Isa>;
  using P = Pooling<Isa>;
  Microkernels table{};
  table.dot.lanes = Isa::kLanes;
  table.dot.rows = Isa::kRows;
  table.dot.vectors = Isa::kVectors;
  table.dot.pairs_saturate = Isa::kPairsSaturate;
  table.dot.input_offset = Isa::kInputOffset;
  table.dot.copy_runs = copy_runs<Isa>;
  table.dot.spin = spin<Isa>;
  add_tiles<Isa>(table.dot);
  table.add = E::template row<E::template add<std::uint8_t>>;
  table.add_to_real = E::template row<E::template add<float>>;
  table.requantize = E::template row<E::requantize>;
  table.quantize = E::template row<E::quantize>;
  table.dequantize = E::template row<E::dequantize>;
  table.compare = E::template row<E::compare>;
  table.copy_bytes = E::template row<E::template copy<std::uint8_t>>;
  table.copy_words = E::template row<E::template copy<std::uint32_t>>;
  table.all_finite = E::all_finite;
  table.weave_three = E::weave_three;
  table.max_pool = P::max;
  table.avg_pool = P::template average<std::uint8_t>;
  table.avg_pool_to_real = P::template average<float>;
  return table;
}

}  // namespace quantkit
