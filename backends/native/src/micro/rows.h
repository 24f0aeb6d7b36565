// Softmax, layer norm, and the extremes of rows of floats. docs/numerics.md gives the rules.
#pragma once

#include "micro/lanes.h"

namespace quantkit {

template <class Isa>
struct Rows : Lanes<Isa> {
  using L = Lanes<Isa>;
  using L::kLanes, L::splat;
  using typename L::Floats, typename L::Words;

  template <class Out>
  static void softmax(const RowTask& given) {
    const RowTask task = given;
    const Index pitch = (task.width + kStripe - 1) / kStripe * kStripe;
    in_groups(task.rows, [&](Index first, int rows) {
      float peaks[kRowsAtOnce], factors[kRowsAtOnce];
      for (int row = 0; row < rows; ++row)
        peaks[row] = gather_scores(task, first + row, task.scratch + row * pitch);
      for (int row = 0; row < rows; ++row) {
        float* scores = task.scratch + row * pitch;
        factors[row] = task.constant / sum(task.width, [&](Index at, Index) QK_INLINED {
                         const Floats powers = exp(load<Isa, Floats>(scores + at) - peaks[row]);
                         L::store_some(powers, scores + at);
                         return powers;
                       });
      }
      for (int row = 0; row < rows; ++row) {
        store_scaled(task, task.scratch + row * pitch, factors[row], row_of<Out>(task.out, first + row));
      }
    });
  }

  static void layer_norm(const RowTask& given) {
    const RowTask task = given;
    const float count = static_cast<float>(task.width);
    in_groups(task.rows, [&](Index first, int rows) {
      float means[kRowsAtOnce], factors[kRowsAtOnce];
      const auto input = [&](int row, Index at, Index left, float rest) QK_INLINED {
        return read(row_of<const float>(task.x, first + row) + at, left, rest);
      };
      for (int row = 0; row < rows; ++row) {
        means[row] =
            sum(task.width, [&](Index at, Index left) QK_INLINED { return input(row, at, left, 0); }) / count;
      }
      for (int row = 0; row < rows; ++row) {
        const float squares = sum(task.width, [&](Index at, Index left) QK_INLINED {
          const Floats centered = input(row, at, left, 0) - means[row];
          return only_first(left, centered * centered);
        });
        factors[row] = 1 / __builtin_sqrtf(squares / count + task.constant);
      }
      for (int row = 0; row < rows; ++row) {
        const float mean = means[row], factor = factors[row];
        float* out = row_of<float>(task.out, first + row);
        each_vector(task.width, [&](Index at, Index left, int) QK_INLINED {
          const Floats normal = (input(row, at, left, 0) - mean) * factor;
          write(Isa::fma(normal, read(task.gain + at, left, 0), read(task.shift + at, left, 0)), out + at,
                left);
        });
      }
    });
  }

  // NaN wins.
  template <bool Highest>
  static void extreme(const RowTask& task) {
    const auto better = [](Floats a, Floats b) QK_INLINED { return Highest ? L::max(a, b) : L::min(a, b); };
    for (Index row = 0; row < task.rows; ++row) {
      const float* x = row_of<const float>(task.x, row);
      Floats best = splat(x[0]), nans{};
      each_vector(task.width, [&](Index at, Index left, int) QK_INLINED {
        const Floats values = read(x + at, left, x[0]);
        best = better(values, best);
        nans = values != values ? values : nans;
      });
      const float nan_or_zero = L::fold(nans, plus);
      *row_of<float>(task.out, row) = nan_or_zero == 0 ? L::fold(best, better) : nan_or_zero;
    }
  }

 private:
  // Every instruction set keeps this many running sums, so that all round alike.
  static constexpr int kStripe = 16, kStripeVectors = kStripe / kLanes;
  static constexpr float kNothing = -__builtin_inff();  // A score whose power is 0.
  static constexpr auto plus = [](Floats a, Floats b) QK_INLINED { return a + b; };

  template <class Item, class Bytes>
  QK_INLINE static Item* row_of(const Grid<Bytes>& grid, Index row) {
    return reinterpret_cast<Item*>(grid.data + row * grid.row_step);
  }

  QK_INLINE static Floats read(const float* from, Index left, float rest) {
    return L::load_some(from, left * sizeof(float), splat(rest));
  }

  QK_INLINE static void write(Floats values, float* to, Index left) {
    L::store_some(values, to, left * sizeof(float));
  }

  QK_INLINE static Floats only_first(Index left, Floats values) {
    static constexpr float kNumbers[kStripe] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return left >= kLanes ? values : load<Isa, Floats>(kNumbers) < splat(left) ? values : Floats{};
  }

  template <class Body>
  QK_INLINE static void in_groups(Index rows, const Body& body) {
    for (Index first = 0; first < rows; first += kRowsAtOnce) {
      body(first, static_cast<int>(smaller(rows - first, kRowsAtOnce)));
    }
  }

  // Calls `body(at, left, v)` for the vector at each position, which is vector `v` of its stripe.
  template <class Body>
  QK_INLINE static void each_vector(Index width, const Body& body) {
    Index at = 0;
    for (; at + kStripe <= width; at += kStripe) {
      QK_UNROLL for (int v = 0; v < kStripeVectors; ++v) body(at + v * kLanes, kLanes, v);
    }
    QK_UNROLL for (int v = 0; v < kStripeVectors; ++v, at += kLanes) {
      if (at < width) body(at, width - at, v);
    }
  }

  template <class Term>
  QK_INLINE static float sum(Index width, const Term& term) {
    Floats sums[kStripeVectors] = {};
    each_vector(width, [&](Index at, Index left, int v) QK_INLINED { sums[v] += term(at, left); });
    QK_UNROLL for (int half = kStripeVectors / 2; half > 0; half /= 2) {
      QK_UNROLL for (int v = 0; v < half; ++v) sums[v] += sums[v + half];
    }
    return L::fold(sums[0], plus);
  }

  // For x up to 0.
  QK_INLINE static Floats exp(Floats x) {
    constexpr float kRounder = 0x1.8p23f;  // Floats this large are whole, and their low bits count units.
    constexpr float kTaylor[] = {1.0 / 120, 1.0 / 24, 1.0 / 6, 0.5, 1, 1};
    const Floats shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
    const Floats r = Isa::fma(n, splat(2.12194440e-4f), Isa::fma(n, splat(-0.693359375f), x));
    Floats power = splat(1.0 / 720);
    QK_UNROLL for (const float coefficient : kTaylor) power = Isa::fma(power, r, splat(coefficient));
    return x < -80.0f ? Floats{} : power * Floats((Words(shifted) + 127) << 23);
  }

  // Adds the mask, fills the last vector up, and returns the highest score. NaN shows later, in the sum.
  QK_INLINE static float gather_scores(const RowTask& task, Index row, float* scores) {
    const float* x = row_of<const float>(task.x, row);
    const float* mask = task.mask.data ? row_of<const float>(task.mask, row) : nullptr;
    Floats peak = splat(kNothing);
    each_vector(task.width, [&](Index at, Index left, int) QK_INLINED {
      Floats values = read(x + at, left, kNothing);
      if (mask) values += read(mask + at, left, 0);
      L::store_some(values, scores + at);
      peak = L::max(values, peak);
    });
    return L::fold(peak, [](Floats a, Floats b) QK_INLINED { return L::max(a, b); });
  }

  QK_INLINE static void store_scaled(const RowTask& task, const float* powers, float factor, float* out) {
    each_vector(task.width, [&](Index at, Index left, int) QK_INLINED {
      write(load<Isa, Floats>(powers + at) * factor, out + at, left);
    });
  }

  QK_INLINE static void store_scaled(const RowTask& task, const float* powers, float factor, Byte* out) {
    const auto narrow = [&]<int N>(Index at, Index count) QK_INLINED {
      Floats values[N];
      QK_UNROLL for (int v = 0; v < N; ++v) {
        values[v] = L::clipped(load<Isa, Floats>(powers + at + v * kLanes) * factor, task.storing);
      }
      Isa::narrow(values, static_cast<int>(task.storing.zero_point), out + at, static_cast<int>(count));
    };
    constexpr int kWide = Isa::kVectors * kLanes;
    Index at = 0;
    for (; at + kWide <= task.width; at += kWide) narrow.template operator()<Isa::kVectors>(at, kWide);
    for (; at < task.width; at += kLanes) narrow.template operator()<1>(at, smaller(task.width - at, kLanes));
  }
};

}  // namespace quantkit
