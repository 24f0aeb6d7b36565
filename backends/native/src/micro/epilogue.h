// A tile on its way from accumulators to stored values. Each method is one line of docs/numerics.md.
//
// `offsets` say where each row belongs, in elements.
#pragma once

#include "isa/partial.h"
#include "micro/dot_kernels.h"

namespace quantkit {

template <class Isa, int Rows, int Vectors>
struct TileShape {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  static constexpr int kLanes = Isa::kLanes;

  template <class Body>
  QK_INLINE static void each(const Body& body) {
    QK_UNROLL for (int v = 0; v < Vectors; ++v) {
      QK_UNROLL for (int row = 0; row < Rows; ++row) body(row, v);
    }
  }

  template <class Vector>
  QK_INLINE static void store_words(const Vector (*words)[Vectors], const PanelTask& task,
                                    const Index* offsets) {
    std::uint8_t* const output = task.destination.output;
    const int channels = task.panel.channels;
    each([&](int row, int v) QK_INLINED {
      store_first<Isa, sizeof(Vector)>(words[row][v], output + (offsets[row] + v * kLanes) * sizeof(float),
                                       lanes_in(v, channels) * sizeof(float));
    });
  }

  QK_INLINE static int lanes_in(int v, int channels) {
    return v + 1 < Vectors ? kLanes : channels - v * kLanes;
  }
};

template <class Isa, int Rows, int Vectors>
struct Values : TileShape<Isa, Rows, Vectors> {
  using Shape = TileShape<Isa, Rows, Vectors>;
  using Shape::each, Shape::kLanes, Shape::lanes_in;
  using typename Shape::Floats;
  using typename Shape::Ints;

  Floats at[Rows][Vectors];

  Values() = default;

  // The sums are Ints, or Floats that they have been rounded to.
  template <class Sums>
  QK_INLINE Values(const Sums (*sums)[Vectors], const Panel& panel) {
    each([&](int row, int v) QK_INLINED {
      const Floats multiplier = of_channels(panel.multipliers, v);
      at[row][v] = __builtin_convertvector(sums[row][v], Floats) * multiplier;
    });
  }

  // With `upper_bias`, the sums may have wrapped, but only because of that part of their bias.
  QK_INLINE Values(const Ints (*sums)[Vectors], const Panel& panel, const std::int32_t* upper_bias) {
    if (!upper_bias) [[likely]] {
      *this = Values(sums, panel);
      return;
    }
    using Words = VectorOf<std::uint32_t, sizeof(Ints)>;
    each([&](int row, int v) QK_INLINED {
      const Ints bias = load<Isa>(upper_bias + v * kLanes);
      const Ints upper = (Ints(Words(sums[row][v]) - (Words(bias) << 16)) >> 16) + bias;
      at[row][v] = long_sum(upper, sums[row][v]) * of_channels(panel.multipliers, v);
    });
  }

  // The upper 24 bits and the lower 16 are each exact as floats, so their sum is rounded only once.
  QK_INLINE static Floats long_sum(Ints upper, Ints wrapped) {
    return Isa::fma(__builtin_convertvector(upper, Floats), splat(0x1p16f),
                    __builtin_convertvector(wrapped & 0xFFFF, Floats));
  }

  QK_INLINE void scale_rows(const Destination& destination, const Index* offsets) {
    // Dividing integers would take as long as all the rest.
    const double pixels_per_channel = 1.0 / destination.channels_per_pixel;
    each([&](int row, int v) QK_INLINED {
      const float factor =
          destination.row_factors[static_cast<Index>(offsets[row] * pixels_per_channel + 0.5)];
      at[row][v] = at[row][v] * factor + of_channels(destination.row_bias, v);
    });
  }

  template <class Item>
  QK_INLINE void add_integers(const PanelTask& task, const Index* offsets) {
    const auto* const residual = reinterpret_cast<const Item*>(task.destination.residual);
    const Floats multiplier = splat(task.epilogue.residual_multiplier);
    // The low bits of this float count units. A conversion would take the ports that multiply.
    const Ints units = Ints(splat(0x1p23f));
    const Floats zero_point = Floats(units | task.epilogue.residual_zero_point);
    each([&](int row, int v) QK_INLINED {
      const Ints stored = Isa::widen(residual + offsets[row] + v * kLanes, lanes_in(v, task.panel.channels));
      at[row][v] = Isa::fma(Floats(units | stored) - zero_point, multiplier, at[row][v]);
    });
  }

  QK_INLINE void add_floats(const PanelTask& task, const Index* offsets) {
    const Floats multiplier = splat(task.epilogue.residual_multiplier);
    each([&](int row, int v) QK_INLINED {
      const Floats stored = load_first<Isa, Floats, sizeof(Floats)>(
          task.destination.residual + (offsets[row] + v * kLanes) * sizeof(float),
          lanes_in(v, task.panel.channels) * sizeof(float));
      at[row][v] = Isa::fma(stored, multiplier, at[row][v]);
    });
  }

  QK_INLINE void gate(const Panel& panel, const Curve& curve) {
    const Floats limit = splat(curve.limit);
    const auto limited = [&](Floats x) QK_INLINED { return Isa::clamp(x, -limit, limit); };
    Floats squares[Rows][Vectors], slopes[Rows][Vectors];
    each([&](int row, int v) QK_INLINED {
      squares[row][v] = limited(at[row][v]) * limited(at[row][v]);
      slopes[row][v] = splat(curve.coefficients[0]);
    });
    for (int term = 1; term < curve.terms; ++term) {
      each([&](int row, int v) QK_INLINED {
        slopes[row][v] = Isa::fma(slopes[row][v], squares[row][v], splat(curve.coefficients[term]));
      });
    }
    each([&](int row, int v) QK_INLINED {
      const Floats t = limited(at[row][v]);
      open(at[row][v], t, slopes[row][v], panel, v);
    });
  }

  // A straight line leaves 0..1 at the curve's limit, so there is no need to stop it there.
  QK_INLINE void gate_linearly(const Panel& panel, const Curve& curve) {
    const Floats slope = splat(curve.coefficients[0]);
    each([&](int row, int v) QK_INLINED { open(at[row][v], at[row][v], slope, panel, v); });
  }

  QK_INLINE void clip(const Epilogue& epilogue) {
    const Floats low = splat(epilogue.low), high = splat(epilogue.high);
    each([&](int row, int v) QK_INLINED { at[row][v] = Isa::clamp(at[row][v], low, high); });
  }

  template <class Item>
  QK_INLINE void round(const PanelTask& task, const Index* offsets) const {
    auto* const output = reinterpret_cast<Item*>(task.destination.output);
    const int zero_point = task.epilogue.zero_point, channels = task.panel.channels;
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      Isa::narrow(at[row], zero_point, output + offsets[row], channels);
    }
  }

  // Every epilogue.
  QK_INLINE void finish(const PanelTask& task, const Index* offsets) {
    const Epilogue& epilogue = task.epilogue;
    if (task.destination.row_factors) scale_rows(task.destination, offsets);
    if (epilogue.residual == Stored::kBytes) add_integers<std::uint8_t>(task, offsets);
    if (epilogue.residual == Stored::kWide) add_integers<std::uint16_t>(task, offsets);
    if (epilogue.residual == Stored::kFloats) add_floats(task, offsets);
    if (epilogue.curve.terms > 0) gate(task.panel, epilogue.curve);
    if (epilogue.clips) clip(epilogue);
    if (epilogue.output == Stored::kFloats) return Shape::store_words(at, task, offsets);
    if (epilogue.output == Stored::kWide) return round<std::uint16_t>(task, offsets);
    round<std::uint8_t>(task, offsets);
  }

 private:
  QK_INLINE static void open(Floats& x, Floats t, Floats slope, const Panel& panel, int v) {
    const Floats opening = Isa::clamp(Isa::fma(t, slope, splat(0.5f)), splat(0), splat(1));
    x = Isa::fma(x * opening, of_channels(panel.gains, v), of_channels(panel.shifts, v));
  }

  QK_INLINE static Floats of_channels(const float* values, int v) {
    return load<Isa, Floats>(values + v * kLanes);
  }
  QK_INLINE static Floats splat(float value) { return value - Floats{}; }
};

// What `Epilogue::in_registers` allows, which is small enough to inline into every tile.
template <class Isa, int Rows, int Vectors>
QK_INLINE void store_in_registers(const typename Isa::Ints (*sums)[Vectors], const PanelTask& task,
                                  const Index* offsets, const std::int32_t* upper_bias) {
  const Epilogue& epilogue = task.epilogue;
  Values<Isa, Rows, Vectors> values(sums, task.panel, upper_bias);
  if (task.destination.residual) values.template add_integers<std::uint8_t>(task, offsets);
  if (epilogue.curve.terms > 0) values.gate_linearly(task.panel, epilogue.curve);
  if (epilogue.clips) values.clip(epilogue);
  if (epilogue.output == Stored::kWide) return values.template round<std::uint16_t>(task, offsets);
  values.template round<std::uint8_t>(task, offsets);
}

// Tiles of all heights share this, whose two rows keep the units busy through a polynomial.
template <class Isa, int Vectors>
[[gnu::noinline]] void store_two_rows(const typename Isa::Ints (*sums)[Vectors], const PanelTask& task,
                                      const Index* offsets, const std::int32_t* upper_bias = nullptr) {
  using Pair = Values<Isa, 2, Vectors>;
  if (task.epilogue.output == Stored::kSums) return Pair::store_words(sums, task, offsets);
  Pair(sums, task.panel, upper_bias).finish(task, offsets);
}

}  // namespace quantkit
