// Convolution as an implicit matrix product: rows are output pixels, columns are output channels, and the
// depth runs over the taps of the window. A block owns one tile of the result and walks the depth in steps
// of 64 bytes. This file holds all but the inner product, which gemm_mma.cu and gemm_dp4a.cu supply.
#pragma once

#include "convolution.cuh"

struct GemmArguments {
  Image x;
  const u8* weights;  // [steps][columns][64]
  Epilogue epilogue;
  int steps;
  int columns;        // Of all groups together.
  int group_columns;  // `group_outputs`, padded to whole tiles.
  int group_outputs;
  int group_inputs;
};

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

  using Sums = int[kThreadRows][kThreadColumns];

  // One step in shared memory: a line of 64 bytes for each row, and then for each column.
  struct Stage {
    Chunk chunks[2 * kSize][kStepChunks];

    // Swizzled, so that one chunk of eight neighbouring lines touches each bank once.
    Chunk& at(int line, int chunk) { return chunks[line][chunk ^ ((line >> 1) & 3)]; }
  };

  const int lane = threadIdx.x % 32;
  const int warp_row = threadIdx.x / 32 % 2 * kWarpRows;
  const int warp_column = threadIdx.x / 64 * kWarpColumns;
  const int first_pixel, first_column, group;

  // Neighbouring blocks share their rows, which then come from L2.
  explicit Tile(const GemmArguments& args)
      : first_pixel(blockIdx.x / (args.columns / kSize) * kSize),
        first_column(blockIdx.x % (args.columns / kSize) * kSize),
        group(first_column / args.group_columns) {}

  // Which packed column a line holds. Line 8j + 2t + i of each 32 takes column 8t + 2j + i, so that a
  // thread's sums are neighbouring channels, and leave in one store with no trip through shared memory.
  int column_on(int line) const {
    return first_column + (line & ~30) + ((line & 6) << 2) + ((line & 24) >> 2);
  }

  void finish(const GemmArguments& args, const Sums& sums) const {
    const int column = first_column + warp_column + lane % 4 * kThreadColumns;
    const int channel = column - group * args.group_columns;
    if (channel >= args.group_outputs) return;
    const Finisher<kThreadColumns> finisher(args.epilogue, column, group * args.group_outputs + channel,
                                            args.group_outputs - channel);
#pragma unroll
    for (int row = 0; row < kThreadRows; ++row) {
      const int pixel = first_pixel + warp_row + 8 * row + lane / 4;
      if (pixel < args.x.geometry.pixels) finisher(pixel, sums[row]);
    }
  }
};

// Finds a thread's share of each step in global memory: one chunk on each of kSlots lines. A tap covers
// kTapBytes channels: 16 where the channel count allows, and otherwise 4.
template <int kSize, int kTapBytes>
class Feeder {
  static constexpr int kLinesPerSlot = Tile<kSize>::kThreads / kStepChunks;
  static constexpr int kRowSlots = kSize / kLinesPerSlot;
  static constexpr int kChunkTaps = 16 / kTapBytes;
  using Piece = Run<u32, kTapBytes / 4>;

 public:
  static constexpr int kSlots = 2 * kRowSlots;

  Feeder(const GemmArguments& args, const Tile<kSize>& tile)
      : args_(args),
        first_channel_(tile.group * args.group_inputs),
        next_taps_(args.x.taps + chunk_ * kChunkTaps),
        weights_(reinterpret_cast<const Chunk*>(args.weights) + chunk_) {
    const Geometry& geometry = args.x.geometry;
    for (int slot = 0; slot < kRowSlots; ++slot) {
      // Rows past the end repeat the last pixel, and are never stored.
      origins_[slot] = geometry.origin(min(tile.first_pixel + line(slot), geometry.pixels - 1));
      columns_[slot] = tile.column_on(line(slot));
    }
    prefetch_taps();
  }

  Chunk& place(typename Tile<kSize>::Stage& stage, int slot) const { return stage.at(line(slot), chunk_); }

  // Calls copy(slot, first word in the chunk, source) for each piece of the next step.
  template <class Copy>
  void feed(Copy copy) {
#pragma unroll
    for (int slot = 0; slot < kRowSlots; ++slot) {
#pragma unroll
      for (int i = 0; i < kChunkTaps; ++i) {
        const u8* source = args_.x.locate(origins_[slot], taps_[i], first_channel_);
        copy(slot, i * kTapBytes / 4, reinterpret_cast<const Piece*>(source));
      }
      copy(kRowSlots + slot, 0, weights_ + columns_[slot] * kStepChunks);
    }
    weights_ += args_.columns * kStepChunks;
    prefetch_taps();
  }

 private:
  static int line(int slot) { return threadIdx.x / kStepChunks + slot * kLinesPerSlot; }

  // One step ahead, so that no copy waits for its address. The table has a spare step at its end.
  void prefetch_taps() {
    for (int i = 0; i < kChunkTaps; ++i) taps_[i] = next_taps_[i];
    next_taps_ += kStepChunks * kChunkTaps;
  }

  const GemmArguments& args_;
  const int chunk_ = threadIdx.x % kStepChunks;
  const int first_channel_;
  const Tap* next_taps_;
  const Chunk* weights_;
  Origin origins_[kRowSlots];
  int columns_[kRowSlots];
  Tap taps_[kChunkTaps];
};
