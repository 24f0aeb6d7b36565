// Elementwise ops, as plain loops that the compiler vectorises for each instruction set.
#pragma once

#include <type_traits>
#include <utility>

#include "micro/microkernels.h"
#include "micro/vectors.h"

namespace quantkit {

template <class Isa>
struct Elementwise {
  // NaN becomes the lowest value.
  static float clamped(float value, float low, float high) {
    value = value > low ? value : low;
    return value < high ? value : high;
  }

  // Clips, and for a byte also rounds half to even and adds the zero point.
  template <class Out>
  static Out stored(float value, const Storing& out) {
    value = clamped(value, out.low, out.high);
    if constexpr (std::is_same_v<Out, float>) return value;
    constexpr float kRounder = 0x1.8p23f;  // Floats this large are whole, and their low bits count units.
    return static_cast<Out>(__builtin_bit_cast(std::uint32_t, value + kRounder + out.zero_point));
  }

  static float rescaled(float x, const Scalars& s) { return (x - s.x_zero_point) * s.x_multiplier; }

  template <class Out>
  static Out add(const Scalars& s, Byte x, Byte y) {
    return stored<Out>(__builtin_fmaf(y - s.y_zero_point, s.y_multiplier, rescaled(x, s)), s.out);
  }

  template <class Out>
  static Out mul(const Scalars& s, Byte x, Byte y) {
    return stored<Out>((x - s.x_zero_point) * (y - s.y_zero_point) * s.x_multiplier, s.out);
  }

  // The second half of a linear resize: `y_multiplier` of the way from one row to the next.
  template <class Out>
  static Out blend(const Scalars& s, float low, float high) {
    return stored<Out>(__builtin_fmaf(high - low, s.y_multiplier, low) * s.x_multiplier, s.out);
  }

  static Byte requantize(const Scalars& s, Byte x) { return stored<Byte>(rescaled(x, s), s.out); }

  static Byte quantize(const Scalars&, float x, float scale, float zero_point) {
    return stored<Byte>(x / scale, {zero_point, -zero_point, 255 - zero_point});
  }

  static float dequantize(const Scalars&, Byte x, float scale, float zero_point) {
    return (x - zero_point) * scale;
  }

  // `bits` holds the answer for each outcome: less, equal, greater, and unordered.
  static Byte compare(const Scalars& s, Byte x, float scale, float zero_point, float y) {
    const float real = dequantize(s, x, scale, zero_point);
    return (s.bits & (real < y ? 1 : real == y ? 2 : real > y ? 4 : 8)) != 0;
  }

  // Flipping the top bit turns an int8 into that value plus 128, and back.
  static Byte flip(const Scalars& s, Byte x) { return x ^ static_cast<Byte>(s.bits); }

  static Byte fill(const Scalars& s) { return static_cast<Byte>(s.bits); }

  static float lookup(const Scalars& s, Byte x) { return static_cast<const float*>(s.table)[x]; }

  template <class Out>
  static Out gate(const Scalars& s, float x, float gain, float shift) {
    const float* curve = static_cast<const float*>(s.table);
    const float t = clamped(x, -curve[0], curve[0]);
    float slope = curve[1];
    QK_UNROLL for (int term = 2; term <= kGateTerms; ++term) slope =
        __builtin_fmaf(slope, t * t, curve[term]);
    const float value = __builtin_fmaf(x * clamped(__builtin_fmaf(t, slope, 0.5f), 0, 1), gain, shift);
    return std::is_same_v<Out, float> ? value : stored<Out>(value, s.out);
  }

  static float sum(const Scalars&, float x, float y) { return x + y; }
  static float difference(const Scalars&, float x, float y) { return x - y; }
  static float product(const Scalars&, float x, float y) { return x * y; }
  static float quotient(const Scalars&, float x, float y) { return x / y; }
  static float minimum(const Scalars&, float x, float y) { return x < y || x != x ? x : y; }
  static float maximum(const Scalars&, float x, float y) { return x > y || x != x ? x : y; }
  static float absolute(const Scalars&, float x) { return __builtin_fabsf(x); }
  static float rint(const Scalars&, float x) { return __builtin_rintf(x); }
  static float sqrt(const Scalars&, float x) { return __builtin_sqrtf(x); }

  // The MapRow that applies one of the functions above.
  template <auto Function>
  static void row(const Scalars& scalars, [[maybe_unused]] const void* const* inputs, void* output,
                  Index count) {
    [&]<class Out, class... In>(Out (*)(const Scalars&, In...)) {
      [&]<std::size_t... Position>(std::index_sequence<Position...>) {
        loop<Function>(scalars, static_cast<Out*>(output), count,
                       static_cast<const In*>(inputs[Position])...);
      }(std::index_sequence_for<In...>{});
    }(Function);
  }

  template <auto Function, class Out, class... In>
  static void loop(const Scalars scalars, Out* __restrict output, Index count, const In*... inputs) {
    for (Index i = 0; i < count; ++i) output[i] = Function(scalars, inputs[i]...);
  }

  static bool all_finite(const float* values, Index count) {
    std::int32_t largest = 0;  // Magnitudes order like their bits, and NaN comes after infinity.
    for (Index i = 0; i < count; ++i) {
      const std::int32_t magnitude = __builtin_bit_cast(std::int32_t, values[i]) & INT32_MAX;
      largest = magnitude > largest ? magnitude : largest;
    }
    return largest < __builtin_bit_cast(std::int32_t, __builtin_inff());
  }
};

}  // namespace quantkit
