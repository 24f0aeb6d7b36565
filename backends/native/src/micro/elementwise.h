// Elementwise ops, as plain loops that the compiler vectorises for each instruction set.
#pragma once

#include <type_traits>
#include <utility>

#include "micro/microkernels.h"

namespace quantkit {

template <class Isa>
struct Elementwise {
  using Byte = std::uint8_t;

  // Clips, and for a byte also rounds half to even and adds the zero point. NaN becomes the lowest value.
  template <class Out>
  static Out stored(float value, float low, float high, float zero_point) {
    value = value > low ? value : low;
    value = value < high ? value : high;
    if constexpr (std::is_same_v<Out, float>) return value;
    constexpr float kRounder = 0x1.8p23f;  // Floats this large are whole, and their low bits count units.
    return static_cast<Out>(__builtin_bit_cast(std::uint32_t, value + kRounder + zero_point));
  }

  template <class Out>
  static Out stored(float value, const Scalars& s) {
    return stored<Out>(value, s.low, s.high, s.zero_point);
  }

  static float rescaled(float x, const Scalars& s) { return (x - s.x_zero_point) * s.x_multiplier; }

  template <class Out>
  static Out add(const Scalars& s, Byte x, Byte y) {
    return stored<Out>(__builtin_fmaf(y - s.y_zero_point, s.y_multiplier, rescaled(x, s)), s);
  }

  static Byte requantize(const Scalars& s, Byte x) { return stored<Byte>(rescaled(x, s), s); }

  static Byte quantize(const Scalars&, float x, float scale, float zero_point) {
    return stored<Byte>(x / scale, -zero_point, 255 - zero_point, zero_point);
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
  template <class Item>
  static Item copy(const Scalars& s, Item x) {
    return x ^ static_cast<Item>(s.bits);
  }

  // The MapRow that applies one of the functions above.
  template <auto Function>
  static void row(const Scalars& scalars, const void* const* inputs, void* output, Index count) {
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

  static void weave_three(const Byte* planes, Index plane_size, Byte* __restrict pixels, Index count) {
    for (Index i = 0; i < count; ++i) {
      for (int plane = 0; plane < 3; ++plane) pixels[3 * i + plane] = planes[plane * plane_size + i];
    }
  }
};

}  // namespace quantkit
