// Convolution as an implicit matrix product: rows are output pixels, columns are output channels, and the
// depth runs over the taps of the window. This file holds all but the inner product, which gemm_mma.cu and
// gemm_dp4a.cu supply.
#pragma once

#include "convolution.cuh"
#include "tile.cuh"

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

// One block's part of the work: finding its operands in global memory, and finishing its sums. A tap covers
// kTapBytes channels: 16 where the channel count allows, and otherwise 4.
template <int kSize, int kTapBytes>
class ConvolutionTile : public Tile<kSize> {
  using Base = Tile<kSize>;
  using Piece = Run<u32, kTapBytes / 4>;
  static constexpr int kChunkTaps = 16 / kTapBytes;
  static_assert(Base::kLinesPerSlot % kWarpColumns == 0, "every slot permutes its columns alike");

 public:
  // Neighbouring blocks share their rows, which then come from L2.
  explicit ConvolutionTile(const GemmArguments& args)
      : args_(args),
        first_pixel_(blockIdx.x / (args.columns / kSize) * kSize),
        first_column_(blockIdx.x % (args.columns / kSize) * kSize),
        group_(first_column_ / args.group_columns),
        next_taps_(args.x.taps + Base::fetched_chunk() * kChunkTaps),
        weights_(reinterpret_cast<const Chunk*>(args.weights) + Base::fetched_chunk()) {
    const Geometry& geometry = args.x.geometry;
    for (int slot = 0; slot < Base::kRowSlots; ++slot) {
      // Rows past the end repeat the last pixel, and are never stored.
      origins_[slot] = geometry.origin(min(first_pixel_ + Base::fetched_line(slot), geometry.pixels - 1));
    }
    weights_ += (first_column_ + Base::column_on(Base::fetched_line(0))) * kStepChunks;
    prefetch_taps();
  }

  // Calls copy(slot, first word in the chunk, source) for each of this thread's pieces of the next step.
  template <class Copy>
  void feed(Copy copy) {
#pragma unroll
    for (int slot = 0; slot < Base::kRowSlots; ++slot) {
#pragma unroll
      for (int i = 0; i < kChunkTaps; ++i) {
        const u8* source = args_.x.locate(origins_[slot], taps_[i], group_ * args_.group_inputs);
        copy(slot, i * kTapBytes / 4, reinterpret_cast<const Piece*>(source));
      }
      copy(Base::kRowSlots + slot, 0, weights_ + slot * Base::kLinesPerSlot * kStepChunks);
    }
    weights_ += args_.columns * kStepChunks;
    prefetch_taps();
  }

  void start(typename Base::Sums& sums) const {
    const auto bias =
        load_aligned<kThreadColumns>(args_.epilogue.bias + first_column_ + this->first_summed_column());
    for (auto& row : sums) row = bias;
  }

  void finish(typename Base::Sums& sums) const {
    const int column = first_column_ + this->first_summed_column();
    const int channel = column - group_ * args_.group_columns;
    if (channel >= args_.group_outputs) return;
    const Finisher<kThreadColumns> finisher(args_.epilogue, column, group_ * args_.group_outputs + channel,
                                            args_.group_outputs - channel);
    // Registers cannot be indexed, and an epilogue for every row would be most of the code. So rows move up.
#pragma unroll 2
    for (int row = 0; row < Base::kThreadRows; ++row) {
      const int pixel = first_pixel_ + this->summed_row(row);
      if (pixel >= args_.x.geometry.pixels) return;
      finisher(pixel, sums[0]);
      for (int next = 1; next < Base::kThreadRows; ++next) sums[next - 1] = sums[next];
    }
  }

 private:
  // One step ahead, so that no copy waits for its address. The table has a spare step at its end.
  void prefetch_taps() {
    for (int i = 0; i < kChunkTaps; ++i) taps_[i] = next_taps_[i];
    next_taps_ += kStepChunks * kChunkTaps;
  }

  const GemmArguments& args_;
  const int first_pixel_, first_column_, group_;
  const Tap* next_taps_;
  const Chunk* weights_;
  Origin origins_[Base::kRowSlots];
  Tap taps_[kChunkTaps];
};
