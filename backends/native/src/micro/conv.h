// Dense conv and fc: each quad of an input pixel is broadcast against a whole panel of output channels.
#pragma once

#include "micro/accumulators.h"

namespace quantkit {

template <class Isa, int Rows, int Vectors>
QK_INLINE void multiply_quad(Accumulators<Isa, Rows, Vectors>& tile,
                             const std::uint8_t* const (&inputs)[Rows], Index offset,
                             const std::int8_t* packed) {
  using Ints = typename Isa::Ints;
  Ints weights[Vectors];
  QK_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load<Isa>(packed + v * sizeof(Ints));
  QK_UNROLL for (int row = 0; row < Rows; ++row) {
    const Ints input = Isa::input(Ints{} + load<Isa, std::int32_t>(inputs[row] + offset));
    QK_UNROLL for (int v = 0; v < Vectors; ++v) Isa::dot(tile.sums[row][v], input, weights[v]);
  }
}

template <class Isa, int Rows, int Vectors>
void conv_tile(ConvTask& task, const Tile& tile) {
  const Panel& panel = task.panel;
  Accumulators<Isa, Rows, Vectors> sums(panel);
  std::uintptr_t prefetch = task.prefetch;
  const Index prefetch_step = task.prefetch_step;

  for (const Span *span = task.spans + tile.first_span, *end = task.spans + tile.end_span; span != end;
       ++span) {
    const std::uint8_t* inputs[Rows];
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      const Index pixel = Index{tile.corners[row]} + span->pixel_offset - task.first_pixel;
      inputs[row] = span->padded_rows >> row & 1 ? task.padding : task.input + pixel * task.bytes_per_pixel;
    }

    const Index first_quad = span->first_tap * task.quads_per_tap;
    const Index size = (span->end_tap * task.quads_per_tap - first_quad) * kQuad;
    const std::int8_t* weights = panel.weights + first_quad * sums.kQuadBytes;
    Index offset = 0;
    do {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch), 0, 2);
      prefetch += prefetch_step;
      multiply_quad(sums, inputs, offset, weights);
      weights += sums.kQuadBytes;
    } while ((offset += kQuad) < size);

    if (const std::int32_t* before = panel.extras_before_tap) {
      for (Index extra = before[span->first_tap]; extra < before[span->end_tap]; ++extra) {
        multiply_quad(sums, inputs, (panel.extra_quads[extra] - first_quad) * kQuad,
                      panel.extra_weights + extra * sums.kQuadBytes);
      }
    }
  }
  task.prefetch = prefetch;
  sums.store(panel, task.epilogue, task.destination, [&](int row) { return Index{tile.pixels[row]}; });
}

template <class Isa>
void copy_runs(const std::uint8_t* from, Index from_step, std::uint8_t* to, Index to_step, Index size,
               Index count) {
  // Short runs are the common case, and two overlapping moves of a fixed size beat a call to memcpy.
  const auto copy_as = [&]<int Move>() {
    for (Index run = 0; run < count; ++run) {
      std::memcpy(to + run * to_step, from + run * from_step, Move);
      std::memcpy(to + run * to_step + size - Move, from + run * from_step + size - Move, Move);
    }
  };
  if (size > 32) {
    for (Index run = 0; run < count; ++run) std::memcpy(to + run * to_step, from + run * from_step, size);
  } else if (size >= 16) {
    copy_as.template operator()<16>();
  } else if (size >= 8) {
    copy_as.template operator()<8>();
  } else if (size >= 4) {
    copy_as.template operator()<4>();
  } else if (size >= 2) {
    copy_as.template operator()<2>();
  } else if (size == 1) {
    copy_as.template operator()<1>();
  }
}

}  // namespace quantkit
