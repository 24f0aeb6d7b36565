// Finishes a layer whose 16-bit input has passed the dot products a byte at a time.
#pragma once

#include "micro/epilogue.h"

namespace quantkit {

// The accumulator is 256 * high + low. The high sums may have wrapped, but the low ones never do.
template <class Isa, int Vectors>
QK_INLINE void join_rows(const PanelTask& task, const ByteSums& sums) {
  using Pair = Values<Isa, 2, Vectors>;
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Words = VectorOf<std::uint32_t, sizeof(Ints)>;

  for (Index first = 0; first < sums.rows; first += 2) {
    // An odd last row is its own partner.
    const Index rows[] = {first, first + 1 < sums.rows ? first + 1 : first};
    const auto offset = [&](Index row) QK_INLINED {
      return (sums.pixels ? sums.pixels[row] : sums.first_pixel + row) * task.destination.channels_per_pixel;
    };
    const Index offsets[] = {offset(rows[0]), offset(rows[1])};
    const auto low = [&](int row, int v)
                         QK_INLINED { return load<Isa>(sums.low + (rows[row] * Vectors + v) * Isa::kLanes); };
    const auto high = [&](int row, int v) QK_INLINED {
      return load<Isa, Words>(sums.high + (rows[row] * Vectors + v) * Isa::kLanes) +
             load<Isa, Words>(sums.high_bias + v * Isa::kLanes);
    };

    Ints wrapped[2][Vectors];
    Pair::each([&](int row, int v)
                   QK_INLINED { wrapped[row][v] = Ints((high(row, v) << 8) + Words(low(row, v))); });
    if (task.epilogue.output == Stored::kSums) {
      Pair::store_words(wrapped, task, offsets);
      continue;
    }
    Floats whole[2][Vectors];
    if (sums.fit_int32) {
      Pair::each([&](int row, int v)
                     QK_INLINED { whole[row][v] = __builtin_convertvector(wrapped[row][v], Floats); });
    } else {
      Pair::each([&](int row, int v) QK_INLINED {
        const Ints upper = Ints(high(row, v) + Words(low(row, v) >> 8)) >> 8;
        whole[row][v] = Pair::long_sum(upper, wrapped[row][v]);
      });
    }
    Pair(whole, task.panel).finish(task, offsets);
  }
}

template <class Isa, int Vectors>
void join_bytes(const PanelTask& given_task, const ByteSums& given_sums) {
  const PanelTask task = given_task;
  const ByteSums sums = given_sums;
  const Epilogue& epilogue = task.epilogue;
  // The compiler drops the loop's own tests from this copy. It serves short sums, beside which they count.
  if (Vectors == Isa::kVectors && sums.fit_int32 && !sums.pixels &&
      task.panel.channels == Vectors * Isa::kLanes && epilogue.output == Stored::kWide &&
      epilogue.residual == Stored::kNothing && epilogue.curve.terms == 0 && !task.destination.row_factors) {
    return join_rows<Isa, Vectors>(task, sums);
  }
  join_rows<Isa, Vectors>(task, sums);
}

}  // namespace quantkit
