// Arm's int8 matrix extension: Neoverse V1 and N2, and later. One `usmmla` is two pixels by two channels by
// two quads.
#pragma once

#include "isa/neon_dot.h"
#include "micro/matrix_kernels.h"

namespace quantkit::neon_i8mm {

struct Isa : neon_dot::Isa {
  static constexpr int kTileRows = 4, kBlockRows = kTileRows;
  static constexpr int kSpeedup = 2;
  static constexpr int kInputOffset = 0;

  static void acquire() {}
  static void release() {}

  QK_INLINE static Ints input(Ints quads) { return quads; }

  QK_INLINE static void dot(Ints& sums, Ints input, Ints weights) {
    sums = Ints(vusdotq_s32(int32x4_t(sums), uint8x16_t(input), int8x16_t(weights)));
  }

  // Puts each channel's quads side by side in twos: channels 0 and 1 in one line, 2 and 3 in the next.
  static void arrange(std::uint8_t* panel, Index steps, int vectors) {
    const int line = vectors * kLanes;
    auto* words = reinterpret_cast<std::int32_t*>(panel);
    for (Index quad = 0; quad < steps * kLanes; quad += 2) {
      for (std::int32_t *at = words + quad * line, *end = at + line; at < end; at += kLanes) {
        const int32x4x2_t zipped = vzipq_s32(vld1q_s32(at), vld1q_s32(at + line));
        vst1q_s32(at, zipped.val[0]);
        vst1q_s32(at + line, zipped.val[1]);
      }
    }
  }

  template <int Vectors>
  struct MatrixUnit {
    static constexpr Index turns(Index) { return 1; }

    template <class Work>
    QK_INLINE static void multiply(Ints (*sums)[Vectors], const MatrixBlock& block, Work& work) {
      work.handover();
      work.turn();
      multiply_block(sums, block, work);
    }

    QK_INLINE static void flush() {}
  };

 private:
  template <int Vectors, class Work>
  QK_INLINE static void multiply_block(Ints (*sums)[Vectors], const MatrixBlock& block, Work& work) {
    int32x4_t squares[kBlockRows][Vectors] = {};  // [r + h][v]: rows r and r + 1, by half h of vector v.
    const std::int8_t* weights = block.weights;
    for (Index step = 0; step < block.steps; ++step, weights += kLanes * sizeof sums[0]) {
      const std::uint8_t* const inputs = block.input + work.offset(step);
      QK_UNROLL for (int row = 0; row < kBlockRows; row += 2) {
        const auto upper = load<Isa>(inputs + row * block.pitch),
                   lower = load<Isa>(inputs + (row + 1) * block.pitch);
        const Ints pairs[] = {low_halves(upper, lower), high_halves(upper, lower)};
        QK_UNROLL for (int line = 0; line < kLanes; ++line) {
          QK_UNROLL for (int v = 0; v < Vectors; ++v) {
            int32x4_t& square = squares[row + line % 2][v];
            square = vusmmlaq_s32(square, uint8x16_t(pairs[line / 2]),
                                  vld1q_s8(weights + (line * Vectors + v) * sizeof(Ints)));
          }
        }
      }
    }
    QK_UNROLL for (int row = 0; row < kBlockRows; row += 2) {
      QK_UNROLL for (int v = 0; v < Vectors; ++v) {
        sums[row][v] = low_halves(Ints(squares[row][v]), Ints(squares[row + 1][v]));
        sums[row + 1][v] = high_halves(Ints(squares[row][v]), Ints(squares[row + 1][v]));
      }
    }
  }

  QK_INLINE static Ints low_halves(Ints a, Ints b) { return Ints(vzip1q_s64(int64x2_t(a), int64x2_t(b))); }
  QK_INLINE static Ints high_halves(Ints a, Ints b) { return Ints(vzip2q_s64(int64x2_t(a), int64x2_t(b))); }
};

}  // namespace quantkit::neon_i8mm
