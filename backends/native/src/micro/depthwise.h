// Depthwise conv: a lane holds one channel of four input rows, so a dot product covers four taps.
#pragma once

#include "micro/accumulators.h"

namespace quantkit {

template <class Isa, int Vectors>
void interleave_rows(const std::uint8_t* const* rows, Index bytes_per_pixel, int channels, Index pixels,
                     std::uint8_t* quads) {
  const std::uint8_t* const starts[kQuad] = {rows[0], rows[1], rows[2], rows[3]};
  for (Index pixel = 0; pixel < pixels; ++pixel) {
    const Index at = pixel * bytes_per_pixel;
    typename Isa::Ints woven[Vectors];
    Isa::interleave({starts[0] + at, starts[1] + at, starts[2] + at, starts[3] + at}, channels, woven);
    QK_UNROLL for (int v = 0; v < Vectors; ++v) {
      const auto ready = Isa::input(woven[v]);
      std::memcpy(quads + (pixel * Vectors + v) * sizeof ready, &ready, sizeof ready);
    }
  }
}

template <class Isa, int Rows, int Vectors>
QK_INLINE void multiply_lanes(Accumulators<Isa, Rows, Vectors>& tile, const std::uint8_t* source, Index step,
                              const std::int8_t* packed) {
  constexpr Index kSize = sizeof(typename Isa::Ints);
  typename Isa::Ints weights[Vectors];
  QK_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load<Isa>(packed + v * kSize);
  QK_UNROLL for (int row = 0; row < Rows; ++row, source = opaque<Isa>(source + step)) {
    QK_UNROLL for (int v = 0; v < Vectors; ++v)
        Isa::dot(tile.sums[row][v], load<Isa>(source + v * kSize), weights[v]);
  }
}

template <class Isa, int Rows, int Vectors>
void depthwise_tiles(const DepthwiseTask& task, Index first_pixel, Index tiles) {
  const Panel& panel = task.panel;
  const Index step = task.source_step;
  for (Index pixel = first_pixel; pixel < first_pixel + tiles * Rows; pixel += Rows) {
    Accumulators<Isa, Rows, Vectors> sums(panel);
    Index quad = 0;
    do {
      multiply_lanes(sums, task.sources[quad] + pixel * step, step, panel.weights + quad * sums.kQuadBytes);
    } while (++quad < task.quads);
    for (Index extra = 0; extra < panel.extras; ++extra) {
      multiply_lanes(sums, task.sources[panel.extra_quads[extra]] + pixel * step, step,
                     panel.extra_weights + extra * sums.kQuadBytes);
    }
    sums.store(task, [&](int row) { return pixel + row; });
  }
}

}  // namespace quantkit
