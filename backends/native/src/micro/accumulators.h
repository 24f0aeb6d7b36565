// A tile of accumulators that lives in registers, from the bias to the stored values.
#pragma once

#include "micro/epilogue.h"

namespace quantkit {

// Hides where a number came from. GCC would otherwise compute all that derives from it before the innermost
// loop, and run out of registers.
template <class Isa, class T>
QK_INLINE T opaque(T number) {
  asm volatile("" : "+r"(number));
  return number;
}

template <class Isa, int Rows, int Vectors>
struct Accumulators : TileShape<Isa, Rows, Vectors> {
  using Ints = typename Isa::Ints;
  using TileShape<Isa, Rows, Vectors>::each;
  static constexpr Index kQuadBytes = Vectors * sizeof(Ints);  // One quad for each channel of the panel.

  Ints sums[Rows][Vectors];

  QK_INLINE explicit Accumulators(const Panel& panel) {
    each([&](int row, int v) QK_INLINED { sums[row][v] = load<Isa>(panel.bias + v * Isa::kLanes); });
  }

  // For rows that belong to neighbouring pixels.
  QK_INLINE void store_run(const PanelTask& task, Index first_pixel,
                           const std::int32_t* upper_bias = nullptr) const {
    const Index step = task.destination.channels_per_pixel;
    Index offsets[Rows] = {opaque<Isa>(first_pixel) * step};
    QK_UNROLL for (int row = 1; row < Rows; ++row) offsets[row] = opaque<Isa>(offsets[row - 1] + step);
    store(task, offsets, upper_bias);
  }

  // `offsets` say where each row belongs, in elements.
  QK_INLINE void store(const PanelTask& task, const Index (&offsets)[Rows],
                       const std::int32_t* upper_bias = nullptr) const {
    if (task.epilogue.in_registers) [[likely]] {
      store_in_registers<Isa, Rows, Vectors>(sums, task, offsets, upper_bias);
      return;
    }
    if (task.epilogue.output == Stored::kPartialSums) {
      auto* const partial = reinterpret_cast<std::int32_t*>(task.destination.output);
      each([&](int row, int v) QK_INLINED {
        const Ints sum = sums[row][v];
        std::memcpy(partial + offsets[row] + v * Isa::kLanes, &sum, sizeof sum);
      });
      return;
    }
    // An odd last row is its own partner.
    constexpr int kEven = (Rows + 1) / 2 * 2;
    Ints spilled[kEven][Vectors];
    Index places[kEven];
    QK_UNROLL for (int row = 0; row < kEven; ++row) {
      const int source = row < Rows ? row : Rows - 1;
      places[row] = offsets[source];
      QK_UNROLL for (int v = 0; v < Vectors; ++v) spilled[row][v] = sums[source][v];
    }
    for (int row = 0; row < kEven; row += 2) {
      store_two_rows<Isa, Vectors>(spilled + row, task, places + row, upper_bias);
    }
  }
};

}  // namespace quantkit
