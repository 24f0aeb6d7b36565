// Dense conv and fc: each quad of an input pixel is broadcast against a whole panel of output channels.
#pragma once

#include <utility>

#include "micro/accumulators.h"

namespace quantkit {

template <class Isa, int Rows, int Vectors>
struct ConvTile : Accumulators<Isa, Rows, Vectors> {
  using Accumulators<Isa, Rows, Vectors>::Accumulators;
  using Accumulators<Isa, Rows, Vectors>::kQuadBytes;
  using Ints = typename Isa::Ints;

  const std::uint8_t* inputs[Rows];

  QK_INLINE void multiply_quad(Index offset, const std::int8_t* packed, Ints flips = Ints{}) {
    Ints weights[Vectors];
    QK_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load<Isa>(packed + v * sizeof(Ints));
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      const Ints input = Isa::input(Ints{} + load<Isa, std::int32_t>(inputs[row] + offset)) ^ flips;
      QK_UNROLL for (int v = 0; v < Vectors; ++v) Isa::dot(this->sums[row][v], input, weights[v]);
    }
  }

  // As many quads as a vector has lanes, where the dot product can broadcast a lane by itself.
  template <int... Lane>
  QK_INLINE void multiply_vector(Index offset, const std::int8_t* packed,
                                 std::integer_sequence<int, Lane...>) {
    Ints quads[Rows];
    QK_UNROLL for (int row = 0; row < Rows; ++row) quads[row] = Isa::input(load<Isa>(inputs[row] + offset));
    (multiply_lane<Lane>(quads, packed + Lane * kQuadBytes), ...);
  }

  template <int Lane>
  QK_INLINE void multiply_lane(const Ints (&quads)[Rows], const std::int8_t* packed) {
    this->each([&](int row, int v) QK_INLINED {
      Isa::template dot_lane<Lane>(this->sums[row][v], quads[row], load<Isa>(packed + v * sizeof(Ints)));
    });
  }

  // A float residual is too large to be in the nearest caches.
  QK_INLINE static void prefetch_floats(const Destination& destination, Index first_pixel) {
    const auto* floats = reinterpret_cast<const float*>(destination.residual);
    ConvTile::each([&](int row, int v) QK_INLINED {
      __builtin_prefetch(floats + (first_pixel + row) * destination.channels_per_pixel + v * Isa::kLanes);
    });
  }

  // From the end of the pass over a 16-bit input's high bytes to the start of that over its low ones.
  QK_INLINE void shift_high_sums(const ConvTask& task) {
    using Words = VectorOf<std::uint32_t, sizeof(Ints)>;  // The sums may wrap on the way.
    QK_UNROLL for (int v = 0; v < Vectors; ++v) {
      const Words bias = (load<Isa, Words>(task.high_bias + v * Isa::kLanes) << 8) +
                         load<Isa, Words>(task.panel.bias + v * Isa::kLanes);
      QK_UNROLL for (auto& row : this->sums) row[v] = Ints((Words(row[v]) << 8) + bias);
    }
  }

  // `inputs` point at the first of the taps.
  QK_INLINE void multiply_taps(ConvTask& task, Index first_tap, Index end_tap) {
    const Panel& panel = task.panel;
    const Index first_quad = first_tap * task.quads_per_tap;
    const Index size = (end_tap * task.quads_per_tap - first_quad) * kQuad;
    const std::int8_t* weights = panel.weights + first_quad * kQuadBytes;
    std::uintptr_t prefetch = task.prefetch;
    const Index prefetch_step = task.prefetch_step;
    Index offset = 0;
    const auto advance = [&](Index quads) QK_INLINED {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch), 0, 2);
      prefetch = opaque<Isa>(prefetch + quads * prefetch_step);
      weights += quads * kQuadBytes;
      offset += quads * kQuad;
    };
    constexpr bool kBroadcasts = requires(Ints x) { Isa::template dot_lane<0>(x, x, x); };
    if constexpr (kBroadcasts) {
      for (; offset + Index{sizeof(Ints)} <= size; advance(Isa::kLanes)) {
        multiply_vector(offset, weights, std::make_integer_sequence<int, Isa::kLanes>{});
      }
    }
    if (Isa::kPairsSaturate && panel.offsets) {
      const std::int32_t *next = panel.offsets, *const end = next + task.quads_per_tap;
      for (const std::int32_t* flipped = next + panel.plain_quads; next != flipped; advance(1)) {
        multiply_quad(*next++, weights);
      }
      const std::uint8_t* flips = panel.flips;
      do {
        multiply_quad(*next++, weights, load<Isa>(flips));
        flips += sizeof(Ints);
        advance(1);
      } while (next != end);
    } else if (!kBroadcasts || offset < size) {
      do {
        multiply_quad(offset, weights);
        advance(1);
      } while (offset < size);
    }
    task.prefetch = prefetch;

    if (const std::int32_t* before = panel.extras_before_tap) {
      for (Index extra = before[first_tap]; extra < before[end_tap]; ++extra) {
        multiply_quad((panel.extra_quads[extra] - first_quad) * kQuad,
                      panel.extra_weights + extra * kQuadBytes);
      }
    }
  }

  QK_INLINE void multiply_rows(ConvTask& task, const std::uint8_t* input, Index first_pixel) {
    inputs[0] = input + first_pixel * task.bytes_per_pixel;
    QK_UNROLL for (int row = 1; row < Rows; ++row) {
      inputs[row] = opaque<Isa>(inputs[row - 1] + task.bytes_per_pixel);
    }
    multiply_taps(task, 0, 1);
  }
};

template <class Isa, int Rows, int Vectors>
void conv_tile(ConvTask& task, const Tile& tile) {
  ConvTile<Isa, Rows, Vectors> sums(task.panel);
  for (const Span *span = task.spans + tile.first_span, *end = task.spans + tile.end_span; span != end;
       ++span) {
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      const Index pixel = Index{tile.corners[row]} + span->pixel_offset;
      sums.inputs[row] =
          span->padded_rows >> row & 1 ? task.padding : task.input + pixel * task.bytes_per_pixel;
    }
    sums.multiply_taps(task, span->first_tap, span->end_tap);
  }
  Index offsets[Rows];
  QK_UNROLL for (int row = 0; row < Rows; ++row) {
    offsets[row] = tile.pixels[row] * task.destination.channels_per_pixel;
  }
  sums.store(task, offsets);
}

template <class Isa, int Rows, int Vectors>
void pointwise_tiles(ConvTask& task, Index first_pixel, Index tiles) {
  for (Index pixel = first_pixel; pixel < first_pixel + tiles * Rows; pixel += Rows) {
    ConvTile<Isa, Rows, Vectors> sums(task.panel);
    if (task.epilogue.residual == Stored::kFloats) sums.prefetch_floats(task.destination, pixel);
    if (task.high_input) [[unlikely]] {
      sums.multiply_rows(task, task.high_input, pixel);
      sums.shift_high_sums(task);
    }
    sums.multiply_rows(task, task.input, pixel);
    sums.store_run(task, pixel);
  }
}

// Runs are short, so one move of a fixed size beats a call to memcpy. The next run mends what it overwrites.
template <class Isa>
void copy_loosely(const Runs& given) {
  const Runs r = given;
  const auto copy = [&](Index size, Index runs) QK_INLINED {
    for (Index row = 0; row < r.rows; ++row) {
      const std::uint8_t* from = r.from + row * r.from_row_step;
      std::uint8_t* to = r.to + row * r.to_row_step;
      _Pragma("GCC unroll 7") for (Index run = 0; run < runs; ++run) {
        std::memcpy(to + run * r.to_run_step, from + run * r.from_run_step, size);
      }
    }
  };
  // The constants unroll the first layers of most networks.
  if (r.size <= kCopySlack / 2 && r.runs == 3) return copy(kCopySlack / 2, 3);
  if (r.size <= kCopySlack && r.runs == 7) return copy(kCopySlack, 7);
  if (r.size <= kCopySlack) return copy(kCopySlack, r.runs);
  copy(r.size, r.runs);
}

}  // namespace quantkit
