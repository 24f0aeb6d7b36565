// Depthwise conv: a lane holds one channel of four input rows, so a dot product covers four taps.
//
// Where pairs of bytes could saturate, a lane holds two rows in 16 bits instead. One of a filter's few
// weights is always 127, so nearly every quad would need an extra pass. A 16-bit input has the same lanes.
#pragma once

#include <type_traits>

#include "micro/accumulators.h"

namespace quantkit {

template <class Isa>
constexpr int kBandRows = Isa::kPairsSaturate ? 2 : kQuad;

template <class Isa, int Vectors>
void interleave_rows(const std::uint8_t* const* rows, Index bytes_per_pixel, int channels, Index pixels,
                     std::uint8_t* quads) {
  const std::uint8_t* starts[kQuad];
  QK_UNROLL for (int row = 0; row < kBandRows<Isa>; ++row) starts[row] = rows[row];
  for (Index pixel = 0; pixel < pixels; ++pixel) {
    const Index at = pixel * bytes_per_pixel;
    typename Isa::Ints woven[Vectors];
    if constexpr (Isa::kPairsSaturate) {
      Isa::interleave_pairs(starts[0] + at, starts[1] + at, channels, woven);
    } else {
      Isa::interleave({starts[0] + at, starts[1] + at, starts[2] + at, starts[3] + at}, channels, woven);
    }
    QK_UNROLL for (int v = 0; v < Vectors; ++v) {
      const auto ready = Isa::input(woven[v]);
      std::memcpy(quads + (pixel * Vectors + v) * sizeof ready, &ready, sizeof ready);
    }
  }
}

template <class Isa, int Vectors>
void interleave_wide(const std::uint8_t* const* rows, Index bytes_per_pixel, int channels, Index pixels,
                     std::uint8_t* pairs) {
  using Words = VectorOf<std::uint32_t, sizeof(typename Isa::Ints)>;
  const std::uint8_t *const upper = rows[0], *const lower = rows[1];
  for (Index pixel = 0; pixel < pixels; ++pixel) {
    QK_UNROLL for (int v = 0; v < Vectors; ++v, pairs += sizeof(Words)) {
      const auto read = [&](const std::uint8_t* row) QK_INLINED {
        const auto* const items = reinterpret_cast<const std::uint16_t*>(row + pixel * bytes_per_pixel);
        return Words(Isa::widen(items + v * Isa::kLanes, TileShape<Isa, 1, Vectors>::lanes_in(v, channels)));
      };
      const Words woven = (read(upper) | read(lower) << 16) ^ kWideOffset * 0x00010001u;
      std::memcpy(pairs, &woven, sizeof woven);
    }
  }
}

template <class Isa, int Rows, int Vectors>
struct DepthwiseTile : Accumulators<Isa, Rows, Vectors> {
  using Accumulators<Isa, Rows, Vectors>::Accumulators;
  using Accumulators<Isa, Rows, Vectors>::kQuadBytes;
  using Ints = typename Isa::Ints;

  template <bool Pairs>
  QK_INLINE static void dot(Ints& sums, Ints input, Ints weights) {
    if constexpr (Pairs) {
      Isa::dot_pairs(sums, input, weights);
    } else {
      Isa::dot(sums, input, weights);
    }
  }

  // `source` is what the first pixel multiplies the quad by, and `step` leads to the next pixel's.
  template <bool Pairs = Isa::kPairsSaturate>
  QK_INLINE void multiply_quad(const std::uint8_t* source, Index step, const std::int8_t* packed) {
    Ints weights[Vectors];
    QK_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load<Isa>(packed + v * sizeof(Ints));
    QK_UNROLL for (int row = 0; row < Rows; ++row, source = opaque<Isa>(source + step)) {
      QK_UNROLL for (int v = 0; v < Vectors; ++v) {
        dot<Pairs>(this->sums[row][v], load<Isa>(source + v * sizeof(Ints)), weights[v]);
      }
    }
  }

  // The same for the `Width` quads of a band at once, loading each column that the windows share only once.
  template <int Width, bool Pairs>
  QK_INLINE void slide(const std::uint8_t* source, const std::int8_t* packed) {
    QK_UNROLL for (int v = 0; v < Vectors; ++v) {
      Ints weights[Width];
      QK_UNROLL for (int tap = 0; tap < Width; ++tap) {
        weights[tap] = load<Isa>(packed + tap * kQuadBytes + v * sizeof(Ints));
      }
      QK_UNROLL for (int column = 0; column < Rows + Width - 1; ++column) {
        const Ints input = load<Isa>(source + column * kQuadBytes + v * sizeof(Ints));
        QK_UNROLL for (int tap = 0; tap < Width; ++tap) {
          if (0 <= column - tap && column - tap < Rows)
            dot<Pairs>(this->sums[column - tap][v], input, weights[tap]);
        }
      }
    }
  }
};

template <class Isa, int Rows, int Vectors>
void depthwise_tiles(const DepthwiseTask& task, const Index* sources, Index first_pixel, Index column,
                     Index tiles) {
  const Panel& panel = task.panel;
  const Index step = task.source_step;
  for (; tiles > 0; --tiles, column += Rows) {
    DepthwiseTile<Isa, Rows, Vectors> sums(panel);
    const std::uint8_t* const bands = task.bands + column * step;
    const auto each_quad = [&](Index width, const auto& multiply) QK_INLINED {
      Index quad = 0;
      do {
        multiply(bands + sources[quad], panel.weights + quad * sums.kQuadBytes);
      } while ((quad += width) < task.quads);
    };
    // `dot_pairs` needs a register for its products, but can take its input from memory.
    constexpr int kSpareRegisters = Isa::kRegisters - Rows * Vectors - 1 + Isa::kPairsSaturate;
    const auto multiply = [&]<bool Pairs>(std::bool_constant<Pairs>) QK_INLINED {
      if (task.sliding_width == 3 && kSpareRegisters > 3) {
        each_quad(3, [&](auto at, auto weights) QK_INLINED { sums.template slide<3, Pairs>(at, weights); });
      } else if (task.sliding_width == 5 && kSpareRegisters > 5) {
        each_quad(5, [&](auto at, auto weights) QK_INLINED { sums.template slide<5, Pairs>(at, weights); });
      } else {
        each_quad(1, [&](auto at, auto weights)
                         QK_INLINED { sums.template multiply_quad<Pairs>(at, step, weights); });
      }
    };
    if (Isa::kPairsSaturate || task.wide) {
      multiply(std::true_type{});
    } else {
      multiply(std::false_type{});
    }
    for (Index extra = 0; !Isa::kPairsSaturate && extra < panel.extras; ++extra) {
      sums.multiply_quad(bands + sources[panel.extra_quads[extra]], step,
                         panel.extra_weights + extra * sums.kQuadBytes);
    }
    sums.store_run(task, first_pixel + column, task.upper_bias);
  }
}

}  // namespace quantkit
