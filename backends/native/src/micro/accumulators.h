// A tile of accumulators that lives in registers, from the bias to the stored bytes.
#pragma once

#include "micro/dot_kernels.h"

namespace quantkit {

template <class Isa, int Rows, int Vectors>
struct Accumulators {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;
  static constexpr Index kQuadBytes = Vectors * sizeof(Ints);  // One quad for each channel of the panel.

  Ints sums[Rows][Vectors];

  QK_INLINE explicit Accumulators(const Panel& panel) {
    each([&](int row, int v) { sums[row][v] = load<Isa>(panel.bias + v * kLanes); });
  }

  template <class Body>
  QK_INLINE static void each(const Body& body) {
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      QK_UNROLL for (int v = 0; v < Vectors; ++v) body(row, v);
    }
  }

  // `pixel_of(row)` says where each row belongs.
  template <class PixelOf>
  QK_INLINE void store(const Panel& panel, const Epilogue& epilogue, const Destination& destination,
                       const PixelOf& pixel_of) const {
    const int channels = panel.channels;
    Index offsets[Rows];
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      offsets[row] = pixel_of(row) * destination.channels_per_pixel;
    }

    Floats values[Rows][Vectors];
    each([&](int row, int v) {
      values[row][v] = to_floats(sums[row][v]) * load<Isa, Floats>(panel.multipliers + v * kLanes);
    });
    if (const std::uint8_t* residual = destination.residual) {
      const Floats multiplier = splat(epilogue.residual_multiplier);
      each([&](int row, int v) {
        const int count = v + 1 < Vectors ? kLanes : channels - v * kLanes;
        const Ints stored = Isa::widen(residual + offsets[row] + v * kLanes, count);
        values[row][v] =
            Isa::fma(to_floats(stored - epilogue.residual_zero_point), multiplier, values[row][v]);
      });
    }
    if (epilogue.clips) {
      const Floats low = splat(epilogue.low), high = splat(epilogue.high);
      each([&](int row, int v) {
        const Floats raised = values[row][v] > low ? values[row][v] : low;  // NaN becomes the lowest value.
        values[row][v] = raised < high ? raised : high;
      });
    }

    std::uint8_t* const output = destination.output;
    if (epilogue.real_output) [[unlikely]] {
      Floats spilled[Rows][Vectors];
      each([&](int row, int v) { spilled[row][v] = values[row][v]; });
      for (int row = 0; row < Rows; ++row) {
        const Index offset = pixel_of(row) * destination.channels_per_pixel;
        std::memcpy(output + offset * sizeof(float), spilled[row], channels * sizeof(float));
      }
      return;
    }
    const int zero_point = epilogue.zero_point;
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      Isa::narrow(values[row], zero_point, output + offsets[row], channels);
    }
  }

 private:
  QK_INLINE static Floats to_floats(Ints ints) { return __builtin_convertvector(ints, Floats); }
  QK_INLINE static Floats splat(float value) { return value - Floats{}; }
};

}  // namespace quantkit
