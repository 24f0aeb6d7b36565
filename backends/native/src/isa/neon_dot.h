// Arm's dot product extension: Neoverse, Apple silicon, and Cortex-A55 and later.
#pragma once

#include <arm_neon.h>

#include "isa/partial.h"
#include "micro/vectors.h"

namespace quantkit::neon_dot {

struct Isa {
  using Ints = std::int32_t __attribute__((vector_size(16)));
  using Floats = float __attribute__((vector_size(16)));
  static constexpr int kLanes = 4, kRows = 6, kVectors = 4, kRegisters = 32;
  static constexpr bool kPairsSaturate = false;
  static constexpr int kInputOffset = 128;  // sdot wants both sides signed.

  QK_INLINE static Ints input(Ints quads) { return Ints(veorq_u8(uint8x16_t(quads), vdupq_n_u8(0x80))); }

  QK_INLINE static void dot(Ints& sums, Ints input, Ints weights) {
    sums = Ints(vdotq_s32(int32x4_t(sums), int8x16_t(input), int8x16_t(weights)));
  }

  QK_INLINE static void dot_pairs(Ints& sums, Ints input, Ints weights) {
    const int16x8_t x = int16x8_t(input), w = int16x8_t(weights);
    const int32x4_t products = vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(w)), vmull_high_s16(x, w));
    sums = Ints(vaddq_u32(uint32x4_t(sums), uint32x4_t(products)));
  }

  template <int Lane>
  QK_INLINE static void dot_lane(Ints& sums, Ints input, Ints weights) {
    sums = Ints(vdotq_laneq_s32(int32x4_t(sums), int8x16_t(weights), int8x16_t(input), Lane));
  }

  QK_INLINE static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

  QK_INLINE static Floats clamp(Floats x, Floats low, Floats high) {
    x = x > low ? x : low;
    return x < high ? x : high;
  }

  QK_INLINE static Ints widen(const std::uint8_t* bytes, int count) {
    const auto word = load_first<Isa, std::uint32_t, kLanes>(bytes, count);
    const uint8x8_t loaded = vcreate_u8(word);
    return Ints(vmovl_u16(vget_low_u16(vmovl_u8(loaded))));
  }

  QK_INLINE static Ints widen(const std::uint16_t* items, int count) {
    return Ints(vmovl_u16(load_first<Isa, uint16x4_t, 2 * kLanes>(items, 2 * count)));
  }

  template <int N>
  QK_INLINE static void narrow(const Floats (&values)[N], int zero_point, std::uint16_t* items, int count) {
    const auto rounded = [&](int v) {
      return vqmovun_s32(vaddq_s32(vcvtnq_s32_f32(values[v]), vdupq_n_s32(zero_point)));
    };
    QK_UNROLL for (int v = 0; v + 1 < N; ++v) vst1_u16(items + v * kLanes, rounded(v));
    store_first<Isa, 2 * kLanes>(rounded(N - 1), items + (N - 1) * kLanes, 2 * (count - (N - 1) * kLanes));
  }

  template <int N>
  QK_INLINE static void narrow(const Floats (&values)[N], int zero_point, std::uint8_t* bytes, int count) {
    const auto rounded = [&](int v) { return vcvtnq_s32_f32(values[v < N ? v : N - 1]); };
    const auto words = [&](int v) {
      return vqaddq_s16(vqmovn_high_s32(vqmovn_s32(rounded(v)), rounded(v + 1)), vdupq_n_s16(zero_point));
    };
    store_first<Isa, N * kLanes>(vqmovun_high_s16(vqmovun_s16(words(0)), words(2)), bytes, count);
  }

  template <int N>
  QK_INLINE static void interleave(const std::uint8_t* const (&rows)[kQuad], int count, Ints (&quads)[N]) {
    const auto row = [&](int index) { return load_first<Isa, uint8x16_t, N * kLanes>(rows[index], count); };
    const uint8x16x2_t ab = vzipq_u8(row(0), row(1)), cd = vzipq_u8(row(2), row(3));
    QK_UNROLL for (int v = 0; v < N; ++v) {
      quads[v] = Ints(vzipq_u16(uint16x8_t(ab.val[v / 2]), uint16x8_t(cd.val[v / 2])).val[v % 2]);
    }
  }
};

}  // namespace quantkit::neon_dot
