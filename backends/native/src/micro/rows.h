// Softmax, the norms, and the extremes of rows of floats. docs/numerics.md gives the rules.
#pragma once

#include <type_traits>

#include "micro/exp.h"

namespace quantkit {

template <class Isa>
struct Rows : Lanes<Isa> {
  using L = Lanes<Isa>;
  using L::kLanes, L::splat;
  using typename L::Floats;

  template <class Out>
  static void softmax(const RowTask& given) {
    const RowTask task = given;
    const Index pitch = (task.width + kStripe - 1) / kStripe * kStripe;
    in_groups(task.rows, [&]<int N>(Index first) QK_INLINED {
      float peaks[N], totals[N];
      gather_scores(task, first, pitch, peaks);
      sum(task.width, totals, [&](int row, Index at, Index) QK_INLINED {
        float* scores = task.scratch + row * pitch + at;
        const Floats powers = Exponential<Isa>(load<Isa, Floats>(scores) - peaks[row]).value();
        L::store_some(powers, scores);
        return powers;
      });
      const float numerator = task.normalizes && !task.value_factors ? task.constant : 1;
      QK_UNROLL for (float& total : totals) total = numerator / total;
      if (std::is_same_v<Out, Byte> && task.value_factors) {
        return quantize_rows(task, first, first + N, [&](Index row) QK_INLINED {
          const float *powers = task.scratch + (row - first) * pitch, total = totals[row - first];
          return [=, factors = task.value_factors](Index at, Index left)
                     QK_INLINED { return read(powers + at, left, 0) * total * read(factors + at, left, 0); };
        });
      }
      for (int row = 0; row < N; ++row) {
        if (task.row_factors) task.row_factors[first + row] = totals[row];
        // A NaN in the sum spreads over the row, as it would from the rule's maximum.
        const bool divides = task.normalizes || totals[row] != totals[row];
        const float *powers = task.scratch + row * pitch, factor = divides ? totals[row] : task.constant;
        L::produce(row_of<Out>(task.out, first + row), task.width, task.storing,
                   [&](Index at, int) QK_INLINED {
                     const Floats shares = load<Isa, Floats>(powers + at) * factor;
                     return sizeof(Out) < sizeof(float) ? L::clipped(shares, task.storing) : shares;
                   });
      }
    });
  }

  // Layer norm if `Centered`. RMS norm is the same without the mean and the shift.
  template <bool Centered>
  static void norm(const RowTask& given) {
    const RowTask task = given;
    const float count = static_cast<float>(task.width);
    in_groups(task.rows, [&]<int N>(Index first) QK_INLINED {
      const auto input = [&](int row, Index at, Index left) QK_INLINED {
        return read(row_of<const float>(task.x, first + row) + at, left, 0);
      };
      float means[N] = {}, factors[N];
      if constexpr (Centered) {
        sum(task.width, means, input);
        QK_UNROLL for (float& mean : means) mean /= count;
      }
      sum(task.width, factors, [&](int row, Index at, Index left) QK_INLINED {
        const Floats centered = input(row, at, left) - means[row];
        return only_first(left, centered * centered);
      });
      QK_UNROLL for (float& factor : factors) factor = 1 / __builtin_sqrtf(factor / count + task.constant);
      each_vector(task.width, [&](Index at, Index left, int) QK_INLINED {
        const Floats gain = read(task.gain + at, left, 0);
        const Floats shift = Centered ? read(task.shift + at, left, 0) : Floats{};
        QK_UNROLL for (int row = 0; row < N; ++row) {
          const Floats normal = (input(row, at, left) - means[row]) * factors[row];
          const Floats values = Centered ? Isa::fma(normal, gain, shift) : normal * gain;
          L::store_some(values, row_of<float>(task.out, first + row) + at, left * sizeof(float));
        }
      });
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

  static void magnitudes(const RowTask& given) {
    const RowTask task = given;
    for (Index row = 0; row < task.rows; ++row)
      *row_of<float>(task.out, row) = magnitude(task.width, 0, reader(task, row));
  }

  // Each row by its own largest magnitude.
  static void quantize(const RowTask& given) {
    const RowTask task = given;
    constexpr Index kRows = 8;
    for (Index first = 0; first < task.rows; first += kRows) {
      quantize_rows(task, first, smaller(first + kRows, task.rows),
                    [&](Index row) QK_INLINED { return reader(task, row); });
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

  QK_INLINE static auto reader(const RowTask& task, Index row) {
    return [x = row_of<const float>(task.x, row)](Index at, Index left)
               QK_INLINED { return read(x + at, left, 0); };
  }

  // The largest of `values(at, left)`, or `least`. Magnitudes order like their bits, and NaN comes last.
  template <class Values>
  QK_INLINE static float magnitude(Index width, float least, const Values& values) {
    using Ints = typename L::Ints;
    const auto larger = [](Ints a, Ints b) QK_INLINED { return a > b ? a : b; };
    Ints largest = Ints(splat(least));
    each_vector(width, [&](Index at, Index left, int)
                           QK_INLINED { largest = larger(largest, Ints(values(at, left)) & INT32_MAX); });
    return __builtin_bit_cast(float, L::fold(largest, larger));
  }

  // `values(row)` gives what `magnitude` takes. All magnitudes come first, so that their waits overlap.
  template <class Values>
  QK_INLINE static void quantize_rows(const RowTask& task, Index first, Index end, const Values& values) {
    for (Index row = first; row < end; ++row)
      task.row_factors[row] = magnitude(task.width, kLeastMagnitude, values(row));
    for (Index row = first; row < end; ++row) {
      const float factor = task.constant / task.row_factors[row];
      const auto of_row = values(row);
      L::produce(row_of<Byte>(task.out, row), task.width, task.storing, [&](Index at, int left) QK_INLINED {
        return L::clipped(of_row(at, left) * factor, task.storing);
      });
    }
  }

  QK_INLINE static Floats only_first(Index left, Floats values) {
    static constexpr float kNumbers[kStripe] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return left >= kLanes ? values : load<Isa, Floats>(kNumbers) < splat(left) ? values : Floats{};
  }

  template <class Body>
  QK_INLINE static void in_groups(Index rows, const Body& body) {
    constexpr int kGroup =
        kRowsAtOnce / kStripeVectors;  // Narrower vectors already come several to a stripe.
    Index first = 0;
    for (; kGroup > 1 && first + kGroup <= rows; first += kGroup) body.template operator()<kGroup>(first);
    for (; first < rows; ++first) body.template operator()<1>(first);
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

  // Of `term(row, at, left)`, for each of N rows.
  template <int N, class Term>
  QK_INLINE static void sum(Index width, float (&totals)[N], const Term& term) {
    Floats sums[N][kStripeVectors] = {};
    each_vector(width, [&](Index at, Index left, int v) QK_INLINED {
      QK_UNROLL for (int row = 0; row < N; ++row) sums[row][v] += term(row, at, left);
    });
    QK_UNROLL for (int row = 0; row < N; ++row) {
      QK_UNROLL for (int half = kStripeVectors / 2; half > 0; half /= 2) {
        QK_UNROLL for (int v = 0; v < half; ++v) sums[row][v] += sums[row][v + half];
      }
      totals[row] = L::fold(sums[row][0], plus);
    }
  }

  // Adds the mask, fills the last vector up, and finds the highest score. NaN shows later, in the sum.
  template <int N>
  QK_INLINE static void gather_scores(const RowTask& task, Index first, Index pitch, float (&peaks)[N]) {
    Floats highest[N];
    QK_UNROLL for (Floats& peak : highest) peak = splat(kNothing);
    each_vector(task.width, [&](Index at, Index left, int) QK_INLINED {
      QK_UNROLL for (int row = 0; row < N; ++row) {
        Floats scores = read(row_of<const float>(task.x, first + row) + at, left, kNothing);
        if (task.key_factors) scores *= read(task.key_factors + at, left, 1);
        if (task.mask.data) scores += read(row_of<const float>(task.mask, first + row) + at, left, 0);
        L::store_some(scores, task.scratch + row * pitch + at);
        highest[row] = L::max(scores, highest[row]);
      }
    });
    const auto higher = [](Floats a, Floats b) QK_INLINED { return L::max(a, b); };
    QK_UNROLL for (int row = 0; row < N; ++row) peaks[row] = L::fold(highest[row], higher);
  }
};

}  // namespace quantkit
