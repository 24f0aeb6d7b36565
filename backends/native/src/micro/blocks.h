// An fc whose weights have a scale for each block. docs/numerics.md gives the rule.
//
// The weights are the unsigned side of the dot product here. Those of 4 bits then need only a mask to unpack,
// and cannot saturate the 16-bit sums of x86 without VNNI.
#pragma once

#include "micro/block_kernels.h"
#include "micro/lanes.h"
#include "micro/prefetch.h"

namespace quantkit::blocks {

template <class Isa>
struct Multiplier : Lanes<Isa> {
  using L = Lanes<Isa>;
  using L::kLanes, L::kSize, L::splat;
  using typename L::Floats, typename L::Ints, typename L::Words;

  // A group's unpacked weights take eight registers for each vector of filters.
  static constexpr int kVectors = Isa::kRegisters / 16;

  static void quantize(const QuantizeTask& given) {
    const QuantizeTask task = given;
    for (Index row = 0; row < task.rows; ++row) {
      const auto* x = reinterpret_cast<const float*>(task.x + row * task.row_step);
      for (Index group = 0; group < task.groups; ++group) {
        const Span span = task.spans[group];
        quantize_group(x + span.first, span.count, task.weight_zero, task.out[group * task.rows + row]);
      }
      // The values become signed in a loop of their own, where no load waits for its store.
      for (Index group = 0; group < task.groups; ++group) {
        Byte* const values = task.out[group * task.rows + row].values;
        QK_UNROLL for (int at = 0; at < kGroup; at += 16) {
          const auto flipped = load<Isa, VectorOf<Byte, 16>>(values + at) ^ 0x80;
          std::memcpy(values + at, &flipped, sizeof flipped);
        }
      }
    }
  }

  template <int Bits, bool ZeroPoints>
  static void multiply(const PanelTask& given) {
    const PanelTask task = given;
    Floats totals[kMaxRows][kVectors];
    for (Index row = 0; row < task.rows; ++row) {
      QK_UNROLL for (Floats& total : totals[row]) total = Floats{};
    }
    const Byte* packed = task.panel;
    const Group* inputs = task.inputs;
    Block block{};
    for (Index group = 0; group < task.groups; ++group, inputs += task.rows) {
      if (task.spans[group].starts_block) block = read_header<ZeroPoints>(task, packed);
      const Weights<Bits> weights(packed);
      Index row = 0;
      for (; row + 2 <= task.rows; row += 2)
        add_rows<2, ZeroPoints>(weights, block, inputs + row, totals + row);
      if (row < task.rows) add_rows<1, ZeroPoints>(weights, block, inputs + row, totals + row);
    }
    store(task, totals);
  }

 protected:
  static constexpr int kQuads = kGroup / kQuad;

  struct Block {
    Floats scales[kVectors], zero_points[kVectors];
  };

  // A group of a panel. Where pairs saturate, an 8-bit weight is two digits of 4 bits. Reading moves `packed`
  // on.
  template <int Bits>
  struct Weights {
    static constexpr int kDigits = Isa::kPairsSaturate ? Bits / 4 : 1;

    QK_INLINE explicit Weights(const Byte*& packed) {
      QK_UNROLL for (Index at = 0; at < Bits * kVectors * kSize; at += 64) {
        prefetch_page_ahead<Isa>(packed + at);
      }
      QK_UNROLL for (int v = 0; v < kVectors; ++v) {
        QK_UNROLL for (int i = 0; i < Bits; ++i) {
          const Words bytes = load<Isa, Words>(packed + (i * kVectors + v) * kSize);
          const Ints low = Ints(bytes & 0x0F0F0F0F), high = Ints(bytes >> 4 & 0x0F0F0F0F);
          if constexpr (Bits == 4) {
            quads[0][i][v] = Isa::input(low);
            quads[0][i + kQuads / 2][v] = Isa::input(high);
          } else if constexpr (kDigits == 2) {
            quads[0][i][v] = low;
            quads[1][i][v] = high;
          } else {
            quads[0][i][v] = Isa::input(Ints(bytes));
          }
        }
      }
      packed += Bits * kVectors * kSize;
    }

    Ints quads[kDigits][kQuads][kVectors];
  };

  QK_INLINE static void quantize_group(const float* x, Index count, std::int32_t weight_zero, Group& out) {
    constexpr int kParts = kGroup / kLanes;
    // Magnitudes order like their bits, and NaN comes last.
    const auto larger = [](Ints a, Ints b) QK_INLINED { return a > b ? a : b; };
    Floats values[kParts];
    Ints bits = Ints(splat(kLeastMagnitude));
    QK_UNROLL for (int v = 0; v < kParts; ++v) {
      const Index left = count - v * kLanes;
      values[v] = left > 0 ? L::load_some(x + v * kLanes, left * sizeof(float), Floats{}) : Floats{};
      bits = larger(bits, Ints(values[v]) & INT32_MAX);
    }
    const float largest = __builtin_bit_cast(float, L::fold(bits, larger)), factor = 127 / largest;
    Floats sums{};
    L::produce(out.values, kGroup, {.zero_point = 128}, [&](Index at, int) QK_INLINED {
      const Floats whole =
          Isa::clamp(values[at / kLanes] * factor, splat(-127), splat(127)) + kRounder - kRounder;
      sums += whole;
      return whole;
    });
    out.step = largest / 127;
    out.sum = L::fold(sums, [](Floats a, Floats b) QK_INLINED { return a + b; });
    out.start = (Isa::kInputOffset - weight_zero) * static_cast<std::int32_t>(out.sum);
  }

  template <bool ZeroPoints>
  QK_INLINE static Block read_header(const PanelTask& task, const Byte*& packed) {
    const Byte* const zero_points = packed + kVectors * kSize / (task.short_scales ? 2 : 1);
    Block block;
    QK_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (task.short_scales) {
        const Words halves = Words(Isa::widen(reinterpret_cast<const Wide*>(packed) + v * kLanes, kLanes));
        block.scales[v] = Floats(Words(Ints(halves << 16) >> 3) & kShortScaleBits) * kShortScaleUnit;
      } else {
        block.scales[v] = load<Isa, Floats>(packed + v * kSize);
      }
      block.zero_points[v] =
          ZeroPoints ? L::to_floats(Isa::widen(zero_points + v * kLanes, kLanes)) : Floats{};
    }
    for (Index at = 0; at < task.header_size; at += 64) prefetch_page_ahead<Isa>(packed + at);
    packed += task.header_size;
    return block;
  }

  QK_INLINE static void store(const PanelTask& task, const Floats (*totals)[kVectors]) {
    for (Index row = 0; row < task.rows; ++row) {
      QK_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Index left = task.filters - v * kLanes;
        if (left > 0) L::store_some(totals[row][v], task.out + row * task.pitch + v * kLanes, left * 4);
      }
    }
  }

  template <int Rows, bool ZeroPoints, int Bits>
  QK_INLINE static void add_rows(const Weights<Bits>& weights, const Block& block, const Group* inputs,
                                 Floats (*totals)[kVectors]) {
    Ints sums[Rows][kVectors];
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      QK_UNROLL for (Ints& sum : sums[row]) sum = Ints{} + inputs[row].start;
    }
    QK_UNROLL for (int digit = 0; digit < Weights<Bits>::kDigits; ++digit) {
      add_products(sums, weights.quads[digit], inputs, 1 << 4 * digit);
    }
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      QK_UNROLL for (int v = 0; v < kVectors; ++v) {
        accumulate<ZeroPoints>(totals[row][v], sums[row][v], inputs[row], block, v);
      }
    }
  }

  template <bool ZeroPoints>
  QK_INLINE static void accumulate(Floats& total, Ints sums, const Group& input, const Block& block, int v) {
    Floats sum = L::to_floats(sums);
    if constexpr (ZeroPoints) sum = Isa::fma(-block.zero_points[v], splat(input.sum), sum);
    total = Isa::fma(sum, input.step * block.scales[v], total);
  }

  // Sixteen products of 4 bits by 8 fit int16, so without VNNI a whole group is widened only once.
  template <int Rows>
  QK_INLINE static void add_products(Ints (&sums)[Rows][kVectors], const Ints (&quads)[kQuads][kVectors],
                                     const Group* inputs, [[maybe_unused]] int place_value) {
    [[maybe_unused]] Ints pairs[Rows][kVectors];
    QK_UNROLL for (int i = 0; i < kQuads; ++i) {
      QK_UNROLL for (int row = 0; row < Rows; ++row) {
        const Ints input = Ints{} + load<Isa, std::int32_t>(inputs[row].values + i * kQuad);
        QK_UNROLL for (int v = 0; v < kVectors; ++v) {
          if constexpr (!Isa::kPairsSaturate) {
            Isa::dot(sums[row][v], quads[i][v], input);
          } else if (i == 0) {
            pairs[row][v] = Ints(Isa::weight_pairs(input, typename Isa::Shorts(quads[i][v])));
          } else {
            Isa::add_pairs(pairs[row][v], quads[i][v], input);
          }
        }
      }
    }
    if constexpr (Isa::kPairsSaturate) {
      QK_UNROLL for (int row = 0; row < Rows; ++row) {
        QK_UNROLL for (int v = 0; v < kVectors; ++v) {
          Isa::dot_pairs(sums[row][v], pairs[row][v], Ints{} + 0x00010001 * place_value);
        }
      }
    }
  }
};

template <class M>
constexpr Kernels kernels() {
  return {.panel_width = M::kVectors * M::kLanes,
          .quantize = M::quantize,
          .multiply = {{M::template multiply<4, false>, M::template multiply<4, true>},
                       {M::template multiply<8, false>, M::template multiply<8, true>}}};
}

}  // namespace quantkit::blocks
