// MatMul of two activations. Neither is known ahead, so both are packed on the way.
//
// A word is one float or a quad of bytes. `y` is packed a panel at a time, as [word of the depth][column].
#pragma once

#include <type_traits>

#include "micro/lanes.h"
#include "micro/matrix_kernels.h"
#include "micro/prefetch.h"

namespace quantkit {

// For a matrix unit whose steps follow each other, with nothing between them. See micro/matrix.h.
template <class Isa>
struct NoSideWork {
  QK_INLINE static Index offset(Index step) { return step * sizeof(typename Isa::Ints); }
  QK_INLINE static void turn() {}
  QK_INLINE static void handover() {}
};

template <class Isa, class Item>
struct Product : Lanes<Isa> {
  using L = Lanes<Isa>;
  using L::kLanes, L::kSize;
  using typename L::Floats, typename L::Ints, typename L::Words;

  static void run(const ProductTask& task) {
    stage_rows(task);
    for (Index column = 0; column < task.columns; column += Isa::kVectors * kLanes) {
      run_panel(task, column, static_cast<int>(smaller(task.columns - column, Isa::kVectors * kLanes)));
    }
  }

  // Stores a product with 16-bit values, from those of their bytes: two, or four if both sides have 16 bits.
  static void join(const ProductTask& task, const std::int32_t* sums, Index part_step, int parts) {
    parts == 2 ? join_parts<0, 8>(task, sums, part_step) : join_parts<0, 8, 8, 16>(task, sums, part_step);
  }

 private:
  static constexpr bool kReal = std::is_same_v<Item, float>;
  static constexpr int kWordItems = kQuad / sizeof(Item);
  // Where neighbouring products are summed in 16 bits, the even and the odd ones take turns.
  static constexpr int kTurns = !kReal && Isa::kPairsSaturate ? 2 : 1;
  static constexpr std::int32_t kOnes = 0x01010101;
  static_assert(Isa::kVectors * kLanes * kTurns <= kPanelLines);

  QK_INLINE static Index words_of(const ProductTask& task) {
    return (task.depth + kWordItems - 1) / kWordItems;
  }

  // The whole sum has 48 bits. Each half of it is exact as a float, so that it is rounded only once.
  template <int... Shifts>
  static void join_parts(const ProductTask& given, const std::int32_t* sums, Index part_step) {
    const ProductTask task = given;
    for (Index row = 0; row < task.rows; ++row) {
      for (Index column = 0; column < task.columns; column += kLanes) {
        const std::int32_t* part = sums + row * kProductColumns + column;
        Words wrapped{};
        Ints upper{};  // Short of the carries, which `wrapped` has.
        constexpr int kShifts[] = {Shifts...};
        QK_UNROLL for (const int shift : kShifts) {
          const Ints sum = load<Isa>(part);
          wrapped += Words(sum) << shift;
          upper += sum >> (24 - shift);
          part += part_step;
        }
        const Ints rest = Ints(wrapped - (Words(upper) << 24));
        const Floats whole[] = {
            Isa::fma(L::to_floats(upper + (rest >> 24)), L::splat(0x1p24f), L::to_floats(rest & 0xFFFFFF))};
        store_row(task, whole, row, column, static_cast<int>(smaller(task.columns - column, kLanes)));
      }
    }
  }

  // With y' = y - 128, which makes `y` signed, and z its zero point likewise:
  //   sum((x - x_zero) * (y' - z)) = sum(x * y') - x_zero * sum(y') - z * sum(x - x_zero)
  // The last part is a term for each row, and the one before it a term for each column.
  static void stage_rows(const ProductTask& given) {
    const ProductTask task = given;
    const Index size = task.depth * sizeof(Item);
    for (Index row = 0; row < task.rows; ++row) {
      Ints sums{};
      Index at = 0;
      for (; at < size; at += kSize) {
        Ints words = L::load_some(task.x.data + row * task.x.row_step + at, size - at, Ints{});
        if constexpr (!kReal) Isa::dot(sums, words = Isa::input(words), Ints{} + kOnes);
        L::store_some(words, task.staged + row * task.pitch + at);
      }
      if constexpr (!kReal) {
        const Index total =
            L::fold(sums, [](Ints a, Ints b) QK_INLINED { return a + b; }) + at * Isa::kInputOffset;
        const Index term = (128 - task.y_zero_point) * (total - task.depth * task.x_zero_point);
        task.row_terms[row] = static_cast<std::uint32_t>(term);
      }
    }
  }

  template <int Vectors = Isa::kVectors>
  static void run_panel(const ProductTask& given, Index column, int columns) {
    if constexpr (Vectors > 1) {
      if (columns <= (Vectors - 1) * kLanes) return run_panel<Vectors - 1>(given, column, columns);
    }
    const ProductTask task = given;
    const Byte* y = task.y.data + column * task.y.column_step;
    if (task.y.column_step == sizeof(Item)) {
      pack_rows<Vectors>(task, y, columns);
    } else {
      pack_columns(task, y, columns, Vectors);
    }
    Words column_terms[Vectors] = {};
    if constexpr (!kReal) finish_panel(task, column_terms);
    if constexpr (requires { Isa::kBlockRows; }) {
      run_blocks(task, column, columns, column_terms);
    } else {
      for (Index row = 0; row < task.rows; row += kProductRows)
        run_tile(task, row, column, columns, column_terms);
    }
  }

  // On a matrix unit. Staged rows end in zeros, so what the panel holds past the depth does not count.
  template <int Vectors>
  QK_INLINE static void run_blocks(const ProductTask& task, Index column, int columns,
                                   const Words (&column_terms)[Vectors]) {
    MatrixBlock block{.pitch = task.pitch,
                      .steps = (task.depth + kSize - 1) / kSize,
                      .weights = reinterpret_cast<const std::int8_t*>(task.panel)};
    Isa::arrange(task.panel, block.steps, Vectors);
    Isa::acquire();
    typename Isa::template MatrixUnit<Vectors> unit;
    for (Index first = 0; first < task.rows; first += Isa::kBlockRows) {
      Ints sums[Isa::kBlockRows][Vectors];
      block.input = task.staged + first * task.pitch;
      block.rows = smaller(task.rows - first, Isa::kBlockRows);
      NoSideWork<Isa> none;
      unit.multiply(sums, block, none);
      unit.flush();
      for (Index row = first; row < smaller(first + Isa::kBlockRows, task.rows); ++row) {
        Ints whole[Vectors];
        QK_UNROLL for (int v = 0; v < Vectors; ++v) {
          whole[v] = Ints(Words(sums[row - first][v]) + column_terms[v] + task.row_terms[row]);
        }
        store_row(task, whole, row, column, columns);
      }
    }
    Isa::release();
  }

  QK_INLINE static Byte* slot(const ProductTask& task, Index word, int turn, int v, int vectors) {
    return task.panel + ((word * kTurns + turn) * vectors + v) * kSize;
  }

  template <int Vectors>
  QK_INLINE static void pack_rows(const ProductTask& task, const Byte* y, int columns) {
    const auto row = [&](Index k) QK_INLINED { return y + smaller(k, task.depth - 1) * task.y.row_step; };
    for (Index word = 0; word < words_of(task); ++word) {
      Ints words[Vectors];
      if constexpr (kReal) {
        QK_UNROLL for (int v = 0; v < Vectors; ++v) {
          words[v] = L::load_some(row(word) + v * kSize, columns * sizeof(float) - v * kSize, Ints{});
        }
      } else {
        const Index k = word * kQuad;
        Isa::interleave({row(k), row(k + 1), row(k + 2), row(k + 3)}, columns, words);
      }
      QK_UNROLL for (int v = 0; v < Vectors; ++v) L::store_some(words[v], slot(task, word, 0, v, Vectors));
    }
  }

  // For a `y` that lies transposed, as the keys of attention do.
  static void pack_columns(const ProductTask& given, const Byte* y, int columns, int vectors) {
    const ProductTask task = given;
    const Index size = task.depth * sizeof(Item);
    for (int v = 0; v < vectors; ++v) {
      for (Index at = 0; at < size; at += kSize) {
        Ints square[kLanes];
        QK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          const Index column = smaller(v * kLanes + lane, columns - 1);
          const Byte* from = y + column * task.y.column_step + at;
          square[lane] = L::load_some(from, size - at, Ints{});
          if constexpr (kReal) prefetch_page_ahead<Isa>(from);  // A decoder's cache comes from memory.
        }
        L::transpose(square);
        QK_UNROLL for (int i = 0; i < kLanes; ++i) {
          L::store_some(square[i], slot(task, at / kQuad + i, 0, v, vectors));
        }
      }
    }
  }

  // Makes the bytes signed, clears those past the depth, and sums the columns.
  template <int Vectors>
  QK_INLINE static void finish_panel(const ProductTask& task, Words (&column_terms)[Vectors]) {
    Ints sums[Vectors] = {};
    for (Index word = 0; word < words_of(task); ++word) {
      const std::uint32_t kept = ~0u >> 8 * (kQuad - smaller(task.depth - word * kQuad, kQuad));
      QK_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Words quads = (load<Isa, Words>(slot(task, word, 0, v, Vectors)) ^ 0x80808080) & kept;
        Isa::dot(sums[v], Ints{} + kOnes, Ints(quads));
        QK_UNROLL for (int turn = 0; turn < kTurns; ++turn) {
          L::store_some(kTurns == 1 ? quads : quads & 0x00FF00FFu << 8 * turn,
                        slot(task, word, turn, v, Vectors));
        }
      }
    }
    const auto factor = static_cast<std::uint32_t>(Isa::kInputOffset - task.x_zero_point);
    QK_UNROLL for (int v = 0; v < Vectors; ++v) column_terms[v] = Words(sums[v]) * factor;
  }

  // A last tile that is not full repeats the last row.
  template <int Vectors>
  QK_INLINE static void run_tile(const ProductTask& task, Index first_row, Index column, int columns,
                                 const Words (&column_terms)[Vectors]) {
    using Sums = std::conditional_t<kReal, Floats, Ints>;
    const auto row_of = [&](int row) QK_INLINED { return smaller(first_row + row, task.rows - 1); };
    Sums sums[kProductRows][Vectors];
    const Byte* inputs[kProductRows];
    QK_UNROLL for (int row = 0; row < kProductRows; ++row) {
      inputs[row] = task.staged + row_of(row) * task.pitch;
      const std::uint32_t term = kReal ? 0 : task.row_terms[row_of(row)];
      QK_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] = Sums(column_terms[v] + term);
    }
    const Byte* packed = task.panel;
    for (Index at = 0, end = words_of(task) * kQuad; at < end; at += kQuad) {
      QK_UNROLL for (int turn = 0; turn < kTurns; ++turn, packed += Vectors * kSize) {
        Sums weights[Vectors];
        QK_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load<Isa, Sums>(packed + v * kSize);
        QK_UNROLL for (int row = 0; row < kProductRows; ++row) {
          const auto input = Sums(Ints{} + load<Isa, std::int32_t>(inputs[row] + at));
          QK_UNROLL for (int v = 0; v < Vectors; ++v) accumulate(sums[row][v], input, weights[v]);
        }
      }
    }

    QK_UNROLL for (int row = 0; row < kProductRows; ++row)
        store_row(task, sums[row], row_of(row), column, columns);
  }

  template <class Sums, int Vectors>
  QK_INLINE static void store_row(const ProductTask& task, const Sums (&sums)[Vectors], Index row,
                                  Index column, int columns) {
    Byte* out = task.out.data + row * task.out.row_step;
    if (!kReal && task.keeps_sums) {
      QK_UNROLL for (int v = 0; v < Vectors; ++v) L::store_some(sums[v], out + column * kQuad + v * kSize);
      return;
    }
    Floats values[Vectors];
    QK_UNROLL for (int v = 0; v < Vectors; ++v) {
      values[v] = __builtin_convertvector(sums[v], Floats) * task.multiplier;
    }
    if (task.row_factors) {
      QK_UNROLL for (Floats& value : values) value *= task.row_factors[row];
    }
    if (task.clips) {
      QK_UNROLL for (Floats& value : values) value = L::clipped(value, task.storing);
    }
    if (task.output_size == sizeof(float)) {
      L::store_panel(values, task.storing, reinterpret_cast<float*>(out) + column, columns);
    } else if (task.output_size == sizeof(Wide)) {
      L::store_panel(values, task.storing, reinterpret_cast<Wide*>(out) + column, columns);
    } else {
      L::store_panel(values, task.storing, out + column, columns);
    }
  }

  QK_INLINE static void accumulate(Ints& sums, Ints x, Ints y) { Isa::dot(sums, x, y); }
  QK_INLINE static void accumulate(Floats& sums, Floats x, Floats y) { sums = Isa::fma(x, y, sums); }
};

}  // namespace quantkit
