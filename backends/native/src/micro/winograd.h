// Winograd's F(4x4, 3x3) in integers, with no rounding. docs/numerics.md derives it.
//
// Transformed weights take eight times the bytes, so they are made just before they are used, and never leave
// the cache.
#pragma once

#include <utility>

#include "micro/accumulators.h"
#include "micro/winograd_kernels.h"

namespace quantkit::winograd {

template <class Isa>
struct Transforms {
  using Shorts = typename Isa::Shorts;
  // Unsigned, because sums wrap on the way.
  using Words = VectorOf<std::uint32_t, sizeof(Shorts)>;

  // B^T d.
  QK_INLINE static void input(const Shorts (&d)[kInputs], Shorts (&out)[kInputs]) {
    const Shorts even = d[4] - d[2], odd = d[3] - d[1], twice_odd = odd + odd;
    const Shorts far_even = d[4] - d[2] * 4, far_odd = d[3] - d[1] * 4;
    out[0] = (d[0] - d[2]) * 4 + even;
    out[1] = far_even + far_odd;
    out[2] = far_even - far_odd;
    out[3] = even + twice_odd;
    out[4] = even - twice_odd;
    out[5] = d[5] - d[3] - (twice_odd + twice_odd);
  }

  // One row of G g. `tap(index, factor)` gives a weight times a constant.
  template <class Tap>
  QK_INLINE static Shorts filter(int point, const Tap& tap) {
    if (point == 0 || point == 5) return tap(point == 0 ? 0 : 2, 6);
    const Shorts ends = tap(0, 1) + tap(2, point < 3 ? 1 : 4), middle = tap(1, point < 3 ? 1 : 2);
    return point % 2 == 1 ? ends + middle : ends - middle;
  }

  // A^T m, which is 24, 12, 6 and 6 times the outputs.
  QK_INLINE static void output(const Words (&m)[kInputs], Words (&out)[kOutputs]) {
    const Words near_sum = m[1] + m[2], near_gap = m[1] - m[2], far_sum = m[3] + m[4], far_gap = m[3] - m[4];
    out[0] = m[0] + far_sum - near_sum * 4;
    out[1] = far_gap - near_gap - near_gap;
    out[2] = far_sum - near_sum;
    out[3] = far_gap + far_gap - near_gap + m[5];
  }

  // Takes those factors out again, along both axes.
  QK_INLINE static typename Isa::Ints divide(Words scaled, int row, int column) {
    constexpr std::uint32_t kInverseOfNine = 0x38E38E39;
    static_assert(kInverseOfNine * 9 == 1);
    const auto twos = [](int output) QK_INLINED { return output < 2 ? 3 - output : 1; };
    return typename Isa::Ints(scaled * kInverseOfNine) >> (twos(row) + twos(column));
  }
};

template <class Isa, class Vector>
QK_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

// `read(row, column)` gives a vector of channels of one of the tile's inputs.
template <class Isa, class Read>
QK_INLINE void transform_input(const Read& read, std::int16_t* points, Index row_step, Index column_step) {
  using Shorts = typename Isa::Shorts;
  Shorts half[kInputs][kInputs];
  QK_UNROLL for (int row = 0; row < kInputs; ++row) {
    Shorts line[kInputs];
    QK_UNROLL for (int column = 0; column < kInputs; ++column) line[column] = read(row, column);
    Transforms<Isa>::input(line, half[row]);
  }
  QK_UNROLL for (int column = 0; column < kInputs; ++column) {
    Shorts line[kInputs], whole[kInputs];
    QK_UNROLL for (int row = 0; row < kInputs; ++row) line[row] = half[row][column];
    Transforms<Isa>::input(line, whole);
    std::int16_t* to = opaque<Isa>(points);
    QK_UNROLL for (int row = 0; row < kInputs; ++row) store<Isa>(to + row * row_step, whole[row]);
    points = to + column_step;
  }
}

template <class Isa>
void transform_inputs(const Block& given) {
  constexpr int kWidth = 2 * Isa::kLanes, kWhole = (1 << kInputs) - 1;
  const Block block = given;
  const Index channels = block.channels, line = block.input_width * channels;
  const Index chunk_step = kInputs * block.points_step,
              row_step = (channels + kChunk - 1) / kChunk * chunk_step;
  for (int index = 0; index < block.count; ++index) {
    const Tile tile = block.tiles[index];
    const auto transform = [&](Index channel, const auto& read) QK_INLINED {
      std::int16_t* to = block.points + channel / kChunk * chunk_step + index * kChunk + channel % kChunk;
      transform_input<Isa>(read, to, row_step, block.points_step);
    };
    Index channel = 0;
    if ((tile.rows & tile.columns) == kWhole) {
      for (; channel + kWidth <= channels; channel += kWidth) {
        const std::uint8_t* from = block.input + tile.corner * channels + channel;
        transform(channel, [&](int row, int column) QK_INLINED {
          if (row > 0 && column == 0) from = opaque<Isa>(from + line);
          return Isa::input_pairs(from + column * channels);
        });
      }
    }
    if (channel == channels) continue;

    const std::uint8_t* pixels[kInputs][kInputs];
    for (int row = 0; row < kInputs; ++row) {
      const int inside = tile.rows >> row & 1 ? tile.columns : 0;
      QK_UNROLL for (int column = 0; column < kInputs; ++column) {
        const Index offset = (tile.corner + column) * channels + row * line;
        pixels[row][column] = inside >> column & 1 ? block.input + offset : block.padding;
      }
    }
    std::uint8_t last[kInputs][kInputs][kWidth];
    for (; channel < channels; channel += kWidth) {
      Index offset = channel;
      if (channels - channel < kWidth) {  // A whole vector could reach past the end of the input.
        std::memset(last, 0, sizeof last);
        for (int point = 0; point < kPoints; ++point) {
          const std::uint8_t*& pixel = pixels[point / kInputs][point % kInputs];
          pixel = static_cast<std::uint8_t*>(
              std::memcpy(last[point / kInputs][point % kInputs], pixel + channel, channels - channel));
        }
        offset = 0;
      }
      transform(channel, [&](int row, int column)
                             QK_INLINED { return Isa::input_pairs(pixels[row][column] + offset); });
    }
  }
}

template <class Isa, int Vectors>
struct Convolution {
  using Ints = typename Isa::Ints;
  using Shorts = typename Isa::Shorts;
  using Words = typename Transforms<Isa>::Words;
  static constexpr int kLanes = Isa::kLanes, kWidth = Vectors * kLanes;
  static constexpr int kRows = Isa::kRows * Isa::kVectors / kVectors;
  static constexpr Index kFilterStep = kChunk * kWidth;

  // One row of points, for `quads` quads of input channels.
  template <int Row>
  static void transform_filters(const Task& task, Index first_quad, Index quads, std::int16_t* filters) {
    // The compiler would turn a multiplication by a known 6 into three other instructions.
    const Shorts six = Shorts{} + opaque<Isa, std::int16_t>(6);
    const Index quad_step = task.quad_step, tap_step = task.quads_per_tap * quad_step;
    const std::int8_t* weights = task.panel.weights + first_quad * quad_step;
    for (Index quad = 0; quad < quads; ++quad, weights += quad_step) {
      QK_UNROLL for (int odd = 0; odd < 2; ++odd) {
        QK_UNROLL for (int v = 0; v < Vectors; ++v, filters += 2 * kLanes) {
          Shorts line[3];
          QK_UNROLL for (int x = 0; x < 3; ++x) {
            line[x] = Transforms<Isa>::filter(Row, [&](int y, int factor) QK_INLINED {
              const Ints both = load<Isa>(weights + (3 * y + x) * tap_step + v * sizeof(Ints));
              return Isa::weight_pairs(both, Shorts(Ints{} + factor * (odd ? 0x01000100 : 0x00010001)));
            });
          }
          const auto tap = [&](int x, std::int16_t factor)
                               QK_INLINED { return factor == 6 ? line[x] * six : line[x] * factor; };
          QK_UNROLL for (int column = 0; column < kInputs; ++column) {
            store<Isa>(filters + column * kFilterStep, Transforms<Isa>::filter(column, tap));
          }
        }
      }
    }
  }

  // One point of `Rows` tiles, over one chunk.
  template <int Rows>
  static void multiply(const std::int16_t* points, const std::int16_t* filters, Index pairs, bool adds,
                       std::int32_t* stored) {
    using Shape = TileShape<Isa, Rows, Vectors>;
    Ints sums[Rows][Vectors];
    if (adds) {
      Shape::each([&](int row, int v)
                      QK_INLINED { sums[row][v] = load<Isa>(stored + row * kWidth + v * kLanes); });
    } else {
      Shape::each([&](int row, int v) QK_INLINED { sums[row][v] = Ints{}; });
    }
    const std::int16_t* const end = points + 2 * pairs;
    // The points and the sums of the next tiles follow these, in L2.
    auto next_points = reinterpret_cast<std::uintptr_t>(points + Rows * kChunk);
    const std::uintptr_t to_sums = reinterpret_cast<std::uintptr_t>(stored + Rows * kWidth) - next_points;
    do {
      __builtin_prefetch(reinterpret_cast<const void*>(next_points));
      __builtin_prefetch(reinterpret_cast<const void*>(next_points + to_sums));
      next_points += kRows * kChunk * sizeof *points / (kChunk / 2);
      Ints weights[Vectors];
      QK_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load<Isa>(filters + v * 2 * kLanes);
      QK_UNROLL for (int row = 0; row < Rows; ++row) {
        const Ints input = Ints{} + load<Isa, std::int32_t>(points + row * kChunk);
        QK_UNROLL for (int v = 0; v < Vectors; ++v) Isa::dot_pairs(sums[row][v], input, weights[v]);
      }
      filters += 2 * kWidth;
      points += 2;
    } while (points != end);
    Shape::each([&](int row, int v)
                    QK_INLINED { store<Isa>(stored + row * kWidth + v * kLanes, sums[row][v]); });
  }

  template <int... Row, int... Less>
  QK_INLINE static void multiply_block(const Block& block, const Task& task,
                                       std::integer_sequence<int, Row...>,
                                       std::integer_sequence<int, Less...>) {
    static constexpr decltype(&transform_filters<0>) kTransforms[] = {transform_filters<Row>...};
    static constexpr decltype(&multiply<1>) kProducts[] = {multiply<Less + 1>...};
    const Index all_pairs = block.channels / 2;
    const std::int16_t* points = block.points;
    std::uintptr_t ahead = task.prefetch;
    for (int row = 0; row < kInputs; ++row) {
      const int end = row == kInputs - 1 ? block.end_tall : block.count;
      for (Index pair = 0; pair < all_pairs; pair += kChunk / 2) {
        const Index pairs = all_pairs - pair < kChunk / 2 ? all_pairs - pair : kChunk / 2;
        kTransforms[row](task, pair / 2, pairs / 2, block.filters);
        for (int column = 0; column < kInputs; ++column, points += block.points_step) {
          // As many bytes as these weights have, at an even pace.
          for (const std::uintptr_t next = ahead + 2 * pairs * kTaps * kWidth / kPoints; ahead < next;
               ahead += 64) {
            __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
          }
          std::int32_t* const sums = block.sums + (row * kInputs + column) * block.sums_step;
          for (int tile = column == kInputs - 1 ? block.first_wide : 0; tile < end;) {
            // A last call of few rows would wait for its own results.
            const int left = end - tile, rows = left <= kRows ? left : left < 2 * kRows ? left / 2 : kRows;
            kProducts[rows - 1](points + tile * kChunk, block.filters + column * kFilterStep, pairs, pair > 0,
                                sums + tile * kWidth);
            tile += rows;
          }
        }
      }
    }
  }

  QK_INLINE static void finish_tile(const Block& block, const Task& task, int index) {
    Words half[kOutputs][Vectors][kInputs];
    const std::int32_t* sums = block.sums + index * kWidth;
    const Index step = block.sums_step;
    for (int column = 0; column < kInputs; ++column, sums += step) {
      QK_UNROLL for (int v = 0; v < Vectors; ++v) {
        Words line[kInputs], outputs[kOutputs];
        QK_UNROLL for (int row = 0; row < kInputs; ++row) {
          line[row] = load<Isa, Words>(sums + row * kInputs * step + v * kLanes);
          if (v * sizeof(Ints) % 64 == 0)
            __builtin_prefetch(sums + row * kInputs * step + v * kLanes + kWidth);
        }
        Transforms<Isa>::output(line, outputs);
        QK_UNROLL for (int row = 0; row < kOutputs; ++row) half[row][v][column] = outputs[row];
      }
    }
    const Tile tile = block.tiles[index];
    for (int row = 0; row < tile.height; ++row) {
      Accumulators<Isa, kOutputs, Vectors> line(task.panel);
      QK_UNROLL for (int v = 0; v < Vectors; ++v) {
        Words outputs[kOutputs];
        Transforms<Isa>::output(half[row][v], outputs);
        QK_UNROLL for (int column = 0; column < kOutputs; ++column) {
          Ints& sum = line.sums[column][v];
          sum = Ints(Words(sum) + Words(Transforms<Isa>::divide(outputs[column], row, column)));
        }
      }
      const Index pixel = tile.pixel + row * block.output_width;
      if (tile.width == kOutputs) [[likely]] {
        line.store_run(task, pixel);
        continue;
      }
      Ints cut[kOutputs][Vectors];
      line.each([&](int column, int v) QK_INLINED { cut[column][v] = line.sums[column][v]; });
      for (int column = 0; column < tile.width; ++column) {
        Accumulators<Isa, 1, Vectors> one(task.panel);
        QK_UNROLL for (int v = 0; v < Vectors; ++v) one.sums[0][v] = cut[column][v];
        one.store_run(task, pixel + column);
      }
    }
  }

  static void run(const Block& given, const Task& task) {
    const Block block = given;
    multiply_block(block, task, std::make_integer_sequence<int, kInputs>{},
                   std::make_integer_sequence<int, kRows>{});
    for (int index = 0; index < block.count; ++index) finish_tile(block, task, index);
  }
};

template <class Isa>
constexpr Kernels kernels() {
  if constexpr (requires { &Isa::input_pairs; }) {
    return {transform_inputs<Isa>, {Convolution<Isa, 1>::run, Convolution<Isa, 2>::run}};
  } else {
    return {};
  }
}

}  // namespace quantkit::winograd
