// How a block shares out one tile of an 8-bit matrix product, whose depth it walks in steps of 64 bytes.
#pragma once

#include "runs.cuh"

using Chunk = Run<u32, 4>;
constexpr int kStepChunks = 4;
constexpr int kWarpColumns = 32;
constexpr int kThreadColumns = 8;

// A square tile with two rows of warps. A thread sums every eighth row of its warp's share, and the columns
// that mma gives it: 2t and 2t + 1 of every eight, where t = lane % 4.
template <int kSize>
struct Tile {
  static constexpr int kWarpRows = kSize / 2;
  static constexpr int kThreadRows = kWarpRows / 8;
  static constexpr int kThreads = 2 * (kSize / kWarpColumns) * 32;

  // Each step, a thread fetches one chunk on each of kSlots lines: those of rows, then those of columns.
  static constexpr int kLinesPerSlot = kThreads / kStepChunks;
  static constexpr int kRowSlots = kSize / kLinesPerSlot;
  static constexpr int kSlots = 2 * kRowSlots;

  using Sums = Run<int, kThreadColumns>[kThreadRows];

  // One step in shared memory: a line of 64 bytes for each row, and then for each column.
  struct Stage {
    Chunk chunks[2 * kSize][kStepChunks];

    // Swizzled, so that one chunk of eight neighbouring lines touches each bank once.
    Chunk& at(int line, int chunk) { return chunks[line][chunk ^ ((line >> 1) & 3)]; }
  };

  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 % 2 * kWarpRows;
  const int warp_column = threadIdx.x / 64 * kWarpColumns;

  static int fetched_chunk() { return threadIdx.x % kStepChunks; }
  static int fetched_line(int slot) { return threadIdx.x / kStepChunks + slot * kLinesPerSlot; }
  static Chunk& place(Stage& stage, int slot) { return stage.at(fetched_line(slot), fetched_chunk()); }

  // Which column a line holds. Line 8j + 2t + i of each 32 takes column 8t + 2j + i, so that a thread's sums
  // are neighbouring columns, and leave in one store with no trip through shared memory.
  static int column_on(int line) { return (line & ~30) + ((line & 6) << 2) + ((line & 24) >> 2); }

  // Where this thread's sums lie in the tile.
  int summed_row(int row) const { return warp_row + 8 * row + lane / 4; }
  int first_summed_column() const { return warp_column + lane % 4 * kThreadColumns; }
};
