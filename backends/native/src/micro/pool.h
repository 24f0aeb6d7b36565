// Pooling of one output pixel, in blocks of channels that fit registers.
#pragma once

#include "micro/elementwise.h"
#include "micro/vectors.h"

namespace quantkit {

template <class Isa>
struct Pooling {
  static void max(const Scalars&, const Patch& patch, void* output) {
    in_blocks(patch.channels, [&]<int Width>(Index first) {
      typedef Byte Bytes __attribute__((vector_size(Width)));
      Bytes highest{};
      each_tap(patch, first, [&](const Byte* tap) {
        Bytes values;
        std::memcpy(&values, tap, Width);
        highest = values > highest ? values : highest;
      });
      std::memcpy(static_cast<Byte*>(output) + first, &highest, Width);
    });
  }

  // The mean is rounded, so unlike all else it depends on the type: `bits` is what was added to the values.
  template <class Out>
  static void average(const Scalars& scalars, const Patch& patch, void* output) {
    const Scalars s = scalars;
    const Index pads = patch.divisor - patch.rows * patch.columns;
    const Index start = pads * static_cast<Index>(s.x_zero_point) - patch.divisor * s.bits;
    const float reciprocal = 1 / static_cast<float>(patch.divisor), zero_point = s.x_zero_point - s.bits;
    const auto sum_as = [&]<class Sum>() {
      in_blocks(patch.channels, [&]<int Width>(Index first) {
        Sum sums[Width] = {};
        each_tap(patch, first, [&](const Byte* tap) {
          _Pragma("GCC unroll 1") for (int i = 0; i < Width; ++i) sums[i] += tap[i];
        });
        Out* __restrict results = static_cast<Out*>(output) + first;
        _Pragma("GCC unroll 1") for (int i = 0; i < Width; ++i) {
          const float mean = static_cast<float>(sums[i] + static_cast<Sum>(start)) * reciprocal;
          results[i] = Elementwise<Isa>::template stored<Out>((mean - zero_point) * s.x_multiplier, s.out);
        }
      });
    };
    if (patch.divisor <= INT32_MAX / 255) [[likely]] {
      sum_as.template operator()<std::int32_t>();
    } else {
      sum_as.template operator()<std::int64_t>();
    }
  }

 private:
  template <int Width = sizeof(typename Isa::Ints), class Body>
  QK_INLINE static void in_blocks(Index channels, const Body& body, Index first = 0) {
    for (; first + Width <= channels; first += Width) body.template operator()<Width>(first);
    if constexpr (Width > 1) in_blocks<(Width > 16 ? 16 : Width / 4)>(channels, body, first);
  }

  template <class Body>
  QK_INLINE static void each_tap(const Patch& patch, Index channel, const Body& body) {
    for (Index row = 0; row < patch.rows; ++row) {
      const Byte* taps = patch.corner + row * patch.row_step + channel;
      for (Index column = 0; column < patch.columns; ++column) body(taps + column * patch.column_step);
    }
  }
};

}  // namespace quantkit
