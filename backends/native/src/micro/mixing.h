// Adds a product of floats to sums that are under way, as attention does for one run of values after another.
#pragma once

#include "micro/lanes.h"
#include "micro/prefetch.h"

namespace quantkit {

template <class Isa>
struct Mixing : Lanes<Isa> {
  using L = Lanes<Isa>;
  using L::kLanes;
  using typename L::Floats;

  static void run(const MixTask& task) {
    Index column = 0;
    for (; column + kWide <= task.columns; column += kWide) run_rows<Isa::kVectors>(task, column, kLanes);
    for (; column < task.columns; column += kLanes) run_rows<1>(task, column, task.columns - column);
  }

 private:
  static constexpr int kWide = Isa::kVectors * kLanes;

  template <int Vectors, int Rows = kProductRows>
  QK_INLINE static void run_rows(const MixTask& task, Index column, Index lanes, Index row = 0) {
    for (; row + Rows <= task.rows; row += Rows)
      run_tile<Rows, Vectors>(task, row, column, lanes * sizeof(float));
    if constexpr (Rows > 1) run_rows<Vectors, Rows - 1>(task, column, lanes, row);
  }

  // Of each vector, only `size` bytes count.
  template <int Rows, int Vectors>
  QK_INLINE static void run_tile(const MixTask& given, Index first, Index column, Index size) {
    const MixTask task = given;
    float* const out = task.sums + first * task.columns + column;
    Floats sums[Rows][Vectors];
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      QK_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = L::load_some(out + row * task.columns + v * kLanes, size, Floats{});
      }
    }
    for (Index k = 0; k < task.depth; ++k) {
      const float* from = reinterpret_cast<const float*>(task.values + k * task.value_step) + column;
      Floats values[Vectors];
      QK_UNROLL for (int v = 0; v < Vectors; ++v) {
        values[v] = L::load_some(from + v * kLanes, size, Floats{});
        if (v * L::kSize % 64 == 0) prefetch_page_ahead<Isa>(from + v * kLanes);
      }
      QK_UNROLL for (int row = 0; row < Rows; ++row) {
        const Floats share = L::splat(task.shares[(first + row) * task.share_pitch + k]);
        QK_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = Isa::fma(share, values[v], sums[row][v]);
      }
    }
    QK_UNROLL for (int row = 0; row < Rows; ++row) {
      QK_UNROLL for (int v = 0; v < Vectors; ++v) {
        L::store_some(sums[row][v], out + row * task.columns + v * kLanes, size);
      }
    }
  }
};

}  // namespace quantkit
