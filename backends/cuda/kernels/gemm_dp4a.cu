// Matrix products for cards before sm_80. They have no asynchronous copies, so the next step waits in
// registers while this one is multiplied, and then moves into the other half of shared memory.
#include "gemm.cuh"
#include "matmul.cuh"
#include "ptx.cuh"

template <bool kSigned, int kSize>
void multiply_dp4a(const Tile<kSize>& tile, typename Tile<kSize>::Stage& stage,
                   typename Tile<kSize>::Sums& sums) {
  constexpr int kRows = Tile<kSize>::kThreadRows;
#pragma unroll 1  // Unrolled, the loads of all four chunks would compete for registers.
  for (int k = 0; k < kStepChunks; ++k) {
    Chunk a[kRows];
    for (int row = 0; row < kRows; ++row) a[row] = stage.at(tile.summed_row(row), k);
#pragma unroll
    for (int column = 0; column < kThreadColumns; ++column) {
      const Chunk b = stage.at(kSize + tile.warp_column + column / 2 * 8 + tile.lane % 4 * 2 + column % 2, k);
      for (int word = 0; word < 4; ++word) {
        for (int row = 0; row < kRows; ++row) {
          sums[row].at[column] = dp4a<kSigned>(a[row].at[word], b.at[word], sums[row].at[column]);
        }
      }
    }
  }
}

template <bool kSigned, int kSize, int kTapBytes>
void gemm_dp4a(const GemmArguments& args) {
  __shared__ typename Tile<kSize>::Stage stages[2];
  ConvolutionTile<kSize, kTapBytes> tile(args);

  constexpr int kSlots = Tile<kSize>::kSlots;
  Chunk held[kSlots];
  const auto hold = [&](int slot, int word, auto* source) {
    const auto piece = *source;
    for (const u32 value : piece.at) held[slot].at[word++] = value;
  };

  typename Tile<kSize>::Sums sums;
  tile.start(sums);
  tile.feed(hold);
  for (int step = 0; step < args.steps; ++step) {
    auto& stage = stages[step % 2];
    for (int slot = 0; slot < kSlots; ++slot) tile.place(stage, slot) = held[slot];
    __syncthreads();  // One barrier is enough: a warp that runs ahead writes to the other stage.
    if (step + 1 < args.steps) tile.feed(hold);
    multiply_dp4a<kSigned>(tile, stage, sums);
  }
  tile.finish(sums);
}

#define GEMM_DP4A(type, is_signed, size, tap_bytes)                        \
  extern "C" __global__ void __launch_bounds__(Tile<size>::kThreads)       \
      gemm_dp4a_##type##_tile##size##_tap##tap_bytes(GemmArguments args) { \
    gemm_dp4a<is_signed, size, tap_bytes>(args);                           \
  }

GEMM_DP4A(uint8, false, 64, 16)
GEMM_DP4A(uint8, false, 64, 4)
GEMM_DP4A(int8, true, 64, 16)
GEMM_DP4A(int8, true, 64, 4)

extern "C" __global__ void __launch_bounds__(MatmulTile::kThreads) matmul_dp4a(MatmulArguments args) {
  matmul<multiply_dp4a<true, kMatmulSize>>(args);
}
