// Any CPU, through the compiler's generic vectors.
#pragma once

#include "micro/vectors.h"

namespace quantkit::portable {

struct Isa {
  using Ints = std::int32_t __attribute__((vector_size(16)));
  using Floats = float __attribute__((vector_size(16)));
  static constexpr int kLanes = 4, kRows = 3, kVectors = 2, kRegisters = 16;
  static constexpr bool kPairsSaturate = false;
  static constexpr int kInputOffset = 0;

  QK_INLINE static Ints input(Ints quads) { return quads; }

  // A single product always fits 16 bits. The sums are unsigned because they may wrap on the way.
  QK_INLINE static void dot(Ints& sums, Ints input, Ints weights) {
    const Shorts even = Shorts(Halves(input) & 0xFF) * (Shorts(Halves(weights) << 8) >> 8);
    const Shorts odd = Shorts(Halves(input) >> 8) * (Shorts(weights) >> 8);
    sums = Ints(Words(sums) + Words(sum_pairs(even) + sum_pairs(odd)));
  }

  QK_INLINE static void dot_pairs(Ints& sums, Ints input, Ints weights) {
    sums = Ints(Words(sums) + Words(first_of(input) * first_of(weights)) +
                Words((input >> 16) * (weights >> 16)));
  }

  QK_INLINE static Floats fma(Floats a, Floats b, Floats c) {
    for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return c;
  }

  QK_INLINE static Floats clamp(Floats x, Floats low, Floats high) {
    x = x > low ? x : low;
    return x < high ? x : high;
  }

  template <class Item>
  QK_INLINE static Ints widen(const Item* items, int count) {
    std::int32_t lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane < count ? items[lane] : 0;
    return load<Isa>(lanes);
  }

  template <int N, class Item>
  static void narrow(const Floats (&values)[N], int zero_point, Item* items, int count) {
    constexpr Item kHighest = -1;
    const float zero = static_cast<float>(zero_point);
    Item rounded[N * kLanes];
    for (int i = 0; i < N * kLanes; ++i) {
      float value = values[i / kLanes][i % kLanes];
      value = value > -zero ? value : -zero;
      value = value < kHighest - zero ? value : kHighest - zero;
      constexpr float kRounder = 0x1.8p23f;  // Floats this large are whole, and their low bits count units.
      rounded[i] = static_cast<Item>(__builtin_bit_cast(std::uint32_t, value + kRounder + zero));
    }
    std::memcpy(items, rounded, count * sizeof(Item));
  }

  template <int N>
  QK_INLINE static void interleave(const std::uint8_t* const (&rows)[kQuad], int count, Ints (&quads)[N]) {
    std::uint8_t woven[N * kLanes][kQuad] = {};
    for (int channel = 0; channel < count; ++channel) {
      for (int row = 0; row < kQuad; ++row) woven[channel][row] = rows[row][channel];
    }
    std::memcpy(quads, woven, sizeof woven);
  }

 private:
  using Shorts = std::int16_t __attribute__((vector_size(16)));
  using Halves = std::uint16_t __attribute__((vector_size(16)));
  using Words = std::uint32_t __attribute__((vector_size(16)));

  QK_INLINE static Ints first_of(Ints pairs) { return Ints(Words(pairs) << 16) >> 16; }
  QK_INLINE static Ints sum_pairs(Shorts pairs) { return first_of(Ints(pairs)) + (Ints(pairs) >> 16); }
};

}  // namespace quantkit::portable
