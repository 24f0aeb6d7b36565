// All that AVX-512 has with and without VNNI: everything but the dot product. A tile is 24 of the 32
// registers.
#pragma once

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"  // GCC 12 warns about its own intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

#include "micro/vectors.h"

namespace quantkit {

template <class Isa>
struct Zmm {
  using Ints = std::int32_t __attribute__((vector_size(64)));
  using Shorts = std::int16_t __attribute__((vector_size(64)));
  using Floats = float __attribute__((vector_size(64)));
  static constexpr int kLanes = 16, kRows = 6, kVectors = 4, kRegisters = 32;
  static constexpr int kInputOffset = 0;

  QK_INLINE static Ints input(Ints quads) { return quads; }

  QK_INLINE static Shorts input_pairs(const std::uint8_t* bytes) {
    const __m256i order =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 1, 3, 4, 6, 5, 7, 8, 10, 9, 11, 12, 14, 13, 15));
    return Shorts(_mm512_cvtepu8_epi16(_mm256_shuffle_epi8(load<Isa, __m256i>(bytes), order)));
  }

  QK_INLINE static Shorts weight_pairs(Ints quads, Shorts factors) {
    return Shorts(_mm512_maddubs_epi16(__m512i(factors), __m512i(quads)));
  }

  QK_INLINE static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  QK_INLINE static Floats clamp(Floats x, Floats low, Floats high) {
    return _mm512_min_ps(_mm512_max_ps(x, low), high);
  }

  QK_INLINE static Ints widen(const std::uint8_t* bytes, int count) {
    const bool whole = __builtin_constant_p(count) && count == kLanes;
    const __m128i loaded = whole ? load<Isa, __m128i>(bytes) : _mm_maskz_loadu_epi8(first(count), bytes);
    return Ints(_mm512_cvtepu8_epi32(loaded));
  }

  QK_INLINE static Ints widen(const std::uint16_t* items, int count) {
    return Ints(_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(first(count), items)));
  }

  template <int N>
  QK_INLINE static void narrow(const Floats (&values)[N], int zero_point, std::uint16_t* items, int count) {
    const auto rounded = [&](int v) {
      return _mm512_add_epi32(_mm512_cvtps_epi32(values[v < N ? v : N - 1]), _mm512_set1_epi32(zero_point));
    };
    QK_UNROLL for (int v = 0; v < N; v += 2) {
      const __m512i packed = _mm512_packus_epi32(rounded(v), rounded(v + 1));
      _mm512_mask_storeu_epi16(items + v * kLanes, first(count - v * kLanes),
                               _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), packed));
    }
  }

  template <int N>
  QK_INLINE static void narrow(const Floats (&values)[N], int zero_point, std::uint8_t* bytes, int count) {
    const auto rounded = [&](int v) { return _mm512_cvtps_epi32(values[v < N ? v : N - 1]); };
    const auto words = [&](int v) {
      return _mm512_adds_epi16(_mm512_packs_epi32(rounded(v), rounded(v + 1)), _mm512_set1_epi16(zero_point));
    };
    const __m512i packed = _mm512_packus_epi16(words(0), words(N > 2 ? 2 : 0));
    // Even its masked part would make a wider store cross cache lines, and hold up later loads.
    if constexpr (N == 1) {
      _mm_mask_storeu_epi8(bytes, first(count), _mm512_castsi512_si128(transposed(packed)));
    } else if constexpr (N == 2) {
      _mm256_mask_storeu_epi8(bytes, first(count), _mm512_castsi512_si256(transposed(packed)));
    } else {
      _mm512_mask_storeu_epi8(bytes, first(count), transposed(packed));
    }
  }

  template <int N>
  QK_INLINE static void interleave(const std::uint8_t* const (&rows)[kQuad], int count, Ints (&quads)[N]) {
    if constexpr (N <= 2) {
      // Two rows share a register, which halves the shuffles.
      const auto two_rows = [&](int index) {
        const auto half = [&](int row) { return _mm256_maskz_loadu_epi8(first(count), rows[row]); };
        const Ints order = {0, 16, 4, 20, 1, 17, 5, 21, 2, 18, 6, 22, 3, 19, 7, 23};
        return _mm512_permutex2var_epi32(_mm512_castsi256_si512(half(index)), __m512i(order),
                                         _mm512_castsi256_si512(half(index + 1)));
      };
      const __m512i ab = two_rows(0), cd = two_rows(2);
      const __m512i columns = _mm512_set4_epi32(0x0F0B0703, 0x0E0A0602, 0x0D090501, 0x0C080400);
      QK_UNROLL for (int v = 0; v < N; ++v) {
        const __m512i squares = v == 0 ? _mm512_unpacklo_epi64(ab, cd) : _mm512_unpackhi_epi64(ab, cd);
        quads[v] = Ints(_mm512_shuffle_epi8(squares, columns));
      }
      return;
    }
    const auto row = [&](int index) {
      return transposed(_mm512_maskz_loadu_epi8(first(count), rows[index]));
    };
    const __m512i a = row(0), b = row(1), c = row(2), d = row(3);
    QK_UNROLL for (int v = 0; v < N; ++v) {
      const __m512i ab = v < 2 ? _mm512_unpacklo_epi8(a, b) : _mm512_unpackhi_epi8(a, b);
      const __m512i cd = v < 2 ? _mm512_unpacklo_epi8(c, d) : _mm512_unpackhi_epi8(c, d);
      quads[v] = Ints(v % 2 == 0 ? _mm512_unpacklo_epi16(ab, cd) : _mm512_unpackhi_epi16(ab, cd));
    }
  }

  template <int N>
  QK_INLINE static void interleave_pairs(const std::uint8_t* upper, const std::uint8_t* lower, int count,
                                         Ints (&pairs)[N]) {
    QK_UNROLL for (int v = 0; v < N; ++v) {
      const int lanes = v + 1 < N ? kLanes : count - v * kLanes;
      pairs[v] = widen(upper + v * kLanes, lanes) | widen(lower + v * kLanes, lanes) << 16;
    }
  }

  QK_INLINE static Ints load_masked(const std::uint8_t* bytes, int count) {
    return Ints(_mm512_maskz_loadu_epi8(first(count), bytes));
  }

  QK_INLINE static void store_masked(Ints vector, std::uint8_t* bytes, int count) {
    _mm512_mask_storeu_epi8(bytes, first(count), __m512i(vector));
  }

 private:
  QK_INLINE static __mmask64 first(int count) { return _bzhi_u64(~0ull, count); }

  // Packing and unpacking work within 128-bit quarters; this makes up for it.
  QK_INLINE static __m512i transposed(__m512i words) {
    const Ints order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return _mm512_permutexvar_epi32(__m512i(order), words);
  }
};

}  // namespace quantkit
