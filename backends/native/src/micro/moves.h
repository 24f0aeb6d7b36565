// Copies between layouts.
#pragma once

#include "micro/lanes.h"

namespace quantkit {

template <class Isa>
struct Moves {
  // `count` runs of `size` bytes; `source(run)` says where each begins.
  template <int Move = 64, class Source>
  QK_INLINE static void copy_runs(const Source& source, Byte* to, Index to_step, Index size, Index count) {
    if (Move == 64 && size > 2 * Move) {
      for (Index run = 0; run < count; ++run) std::memcpy(to + run * to_step, source(run), size);
    } else if (size >= Move) {
      // Two overlapping moves of a fixed size beat a call to memcpy.
      for (Index run = 0; run < count; ++run) {
        const Byte* from = source(run);
        std::memcpy(to + run * to_step, from, Move);
        if (Move > 1) std::memcpy(to + run * to_step + size - Move, from + size - Move, Move);
      }
    } else if constexpr (Move > 1) {
      copy_runs<Move / 2>(source, to, to_step, size, count);
    }
  }

  template <class Item>
  static void move(Grid<const Byte> from, Grid<Byte> to, Index rows, Index columns) {
    constexpr Index kItem = sizeof(Item), kSquare = 16 / kItem;
    if (to.column_step != kItem && to.row_step == kItem) {
      move<Item>(turned(from), turned(to), columns, rows);
    } else if (to.column_step != kItem) {
      one_by_one<Item>(from, to, rows, columns);
    } else if (from.column_step == kItem) {
      const auto source = [&](Index row) { return from.data + row * from.row_step; };
      copy_runs(source, to.data, to.row_step, columns * kItem, rows);
    } else if (from.column_step == 0 && columns >= kSquare) {
      fill<Item>(from, to, rows, columns);
    } else if (from.row_step == kItem && smaller(rows, columns) >= kSquare) {
      transpose<Item>(from, to, rows, columns);
    } else if (from.row_step == kItem && to.row_step == columns * kItem && columns <= 4) {
      weave<Item>(from.data, from.column_step, to.data, rows, columns);
    } else {
      one_by_one<Item>(from, to, rows, columns);
    }
  }

 private:
  template <class Item>
  QK_INLINE static Grid<Item> turned(Grid<Item> grid) {
    return {grid.data, grid.column_step, grid.row_step};
  }

  template <class Item>
  static void one_by_one(Grid<const Byte> from, Grid<Byte> to, Index rows, Index columns) {
    if (columns < 8 && rows > columns) return one_by_one<Item>(turned(from), turned(to), columns, rows);
    for (Index row = 0; row < rows; ++row) {
      const Byte* source = from.data + row * from.row_step;
      Byte* target = to.data + row * to.row_step;
      _Pragma("GCC unroll 4") for (Index column = 0; column < columns; ++column) {
        std::memcpy(target + column * to.column_step, source + column * from.column_step, sizeof(Item));
      }
    }
  }

  template <class Item>
  static void fill(Grid<const Byte> from, Grid<Byte> to, Index rows, Index columns) {
    for (Index row = 0; row < rows; ++row) {
      const Item value = load<Isa, Item>(from.data + row * from.row_step);
      Item* target = reinterpret_cast<Item*>(to.data + row * to.row_step);
      for (Index column = 0; column < columns; ++column) target[column] = value;
    }
  }

  // In squares of 16 bytes a side. The last ones overlap their neighbours.
  template <class Item>
  static void transpose(Grid<const Byte> from, Grid<Byte> to, Index rows, Index columns) {
    typedef Item Side __attribute__((vector_size(16)));
    constexpr int kSquare = 16 / sizeof(Item);
    for (Index top = 0; top < rows; top += kSquare) {
      for (Index left = 0; left < columns; left += kSquare) {
        const Index row = smaller(top, rows - kSquare), column = smaller(left, columns - kSquare);
        const Byte* source = from.data + row * sizeof(Item) + column * from.column_step;
        Byte* target = to.data + row * to.row_step + column * sizeof(Item);
        Side square[kSquare];
        QK_UNROLL for (int i = 0; i < kSquare; ++i)
            std::memcpy(&square[i], source + i * from.column_step, 16);
        Lanes<Isa>::transpose(square);
        QK_UNROLL for (int i = 0; i < kSquare; ++i) std::memcpy(target + i * to.row_step, &square[i], 16);
      }
    }
  }

  // Turns a few planes, such as the three of a photo, into pixels.
  template <class Item, int Planes = 4>
  static void weave(const Byte* from, Index plane_step, Byte* __restrict to, Index pixels, Index planes) {
    if constexpr (Planes > 1) {
      if (planes < Planes) return weave<Item, Planes - 1>(from, plane_step, to, pixels, planes);
    }
    for (Index pixel = 0; pixel < pixels; ++pixel) {
      for (int plane = 0; plane < Planes; ++plane) {
        reinterpret_cast<Item*>(to)[pixel * Planes + plane] =
            reinterpret_cast<const Item*>(from + plane * plane_step)[pixel];
      }
    }
  }
};

}  // namespace quantkit
