// What microkernels may ask of an instruction set.
//
// An Isa supplies the vector types Ints and Floats of kLanes lanes, of which kRegisters exist, the largest
// tile kRows by kVectors, and:
//   input(quads)               prepares input bytes for `dot`
//   dot(sums, input, weights)  adds the four products of each lane
//   dot_pairs(sums, input, weights)            the same for lanes that hold two int16
//   dot_lane<i>(sums, input, weights)          optional: the same with lane i of `input` in every lane
//   fma(a, b, c)               a * b + c, rounded once
//   clamp(x, low, high)        NaN becomes `low`
//   widen(items, count)        one item of 8 or 16 bits to each lane, reading only `count`
//   narrow(values, zero_point, items, count)   rounds half to even, adds, saturates, and writes `count`
//   interleave(rows, count, quads)             byte i of four rows to lane i, reading only `count`
//
// For Winograd's method, and where kPairsSaturate, there is also a vector type Shorts, of int16, and:
//   input_pairs(bytes)                         each quad to two lanes: its even bytes, and then its odd ones
//   weight_pairs(quads, factors)               each two signed bytes times two factors, summed
//   interleave_pairs(upper, lower, count, pairs)   like `interleave`, for two rows
#pragma once

#include <cstdint>
#include <cstring>

// Accumulators stay in registers only if every loop over them is unrolled and every call is inlined.
// Under a sanitizer nothing stays in registers, and both would only make the build several times as long.
#ifdef __SANITIZE_ADDRESS__
#define QK_INLINE inline
#define QK_INLINED
#define QK_UNROLL
#else
#define QK_INLINE [[gnu::always_inline]] inline
#define QK_INLINED __attribute__((always_inline))  // The same for a lambda.
#define QK_UNROLL _Pragma("GCC unroll 16")
#endif

namespace quantkit {

// The bytes that one lane of a dot product multiplies and sums.
constexpr int kQuad = 4;

// GCC drops the attribute from an alias that depends on a template parameter, but not from a member.
template <class Item, int Size>
struct VectorType {
  typedef Item Type __attribute__((vector_size(Size)));
};

template <class Item, int Size>
using VectorOf = typename VectorType<Item, Size>::Type;

template <class Isa, class Vector = typename Isa::Ints>
QK_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

}  // namespace quantkit
