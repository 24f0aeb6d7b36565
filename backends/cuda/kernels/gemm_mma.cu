// Matrix products on tensor cores, for sm_80 and later. In a convolution, asynchronous copies keep two steps
// in flight while a third is multiplied.
#include "gemm.cuh"
#include "matmul.cuh"
#include "ptx.cuh"

template <bool kSigned, int kSize>
void multiply_mma(const Tile<kSize>& tile, typename Tile<kSize>::Stage& stage,
                  typename Tile<kSize>::Sums& sums) {
  constexpr int kColumnBlocks = kWarpColumns / 8;
  const int column = kSize + tile.warp_column + tile.lane / 16 * 8 + tile.lane % 8;
#pragma unroll
  for (int k = 0; k < kStepChunks; k += 2) {
    Chunk b[kColumnBlocks / 2];  // Two words for each eight columns.
#pragma unroll
    for (int j = 0; j < kColumnBlocks; j += 2) {
      b[j / 2] = load_matrices(&stage.at(column + 8 * j, k + tile.lane / 8 % 2));
    }
#pragma unroll
    for (int row = 0; row < Tile<kSize>::kThreadRows; row += 2) {
      const Chunk a = load_matrices(&stage.at(tile.warp_row + 8 * row + tile.lane % 16, k + tile.lane / 16));
#pragma unroll
      for (int j = 0; j < kColumnBlocks; ++j) {
        const u32* words = &b[j / 2].at[j % 2 * 2];
        mma<kSigned>(a, words[0], words[1], &sums[row].at[2 * j], &sums[row + 1].at[2 * j]);
      }
    }
  }
}

template <bool kSigned, int kSize, int kTapBytes>
void gemm_mma(const GemmArguments& args) {
  constexpr int kStages = 3;
  __shared__ typename Tile<kSize>::Stage stages[kStages];
  ConvolutionTile<kSize, kTapBytes> tile(args);

  // Past the last step the groups are empty, which keeps the count of pending ones simple.
  const auto request = [&](int step) {
    if (step < args.steps) {
      auto& stage = stages[step % kStages];
      tile.feed(
          [&](int slot, int word, auto* source) { copy_async(&tile.place(stage, slot).at[word], source); });
    }
    commit_copies();
  };

  typename Tile<kSize>::Sums sums;
  tile.start(sums);
  for (int step = 0; step < kStages - 1; ++step) request(step);
  for (int step = 0; step < args.steps; ++step) {
    await_copies<kStages - 2>();
    __syncthreads();  // This step has arrived for all threads, and all have left the previous one.
    request(step + kStages - 1);
    multiply_mma<kSigned>(tile, stages[step % kStages], sums);
  }
  tile.finish(sums);
}

// Sixteen warps to a multiprocessor leave each thread 128 registers.
#define GEMM_MMA(type, is_signed, size, tap_bytes)                                               \
  extern "C" __global__ void __launch_bounds__(Tile<size>::kThreads, 512 / Tile<size>::kThreads) \
      gemm_mma_##type##_tile##size##_tap##tap_bytes(GemmArguments args) {                        \
    gemm_mma<is_signed, size, tap_bytes>(args);                                                  \
  }

GEMM_MMA(uint8, false, 128, 16)
GEMM_MMA(uint8, false, 64, 16)
GEMM_MMA(uint8, false, 64, 4)
GEMM_MMA(int8, true, 128, 16)
GEMM_MMA(int8, true, 64, 16)
GEMM_MMA(int8, true, 64, 4)

extern "C" __global__ void __launch_bounds__(MatmulTile::kThreads) matmul_mma(MatmulArguments args) {
  matmul<multiply_mma<true, kMatmulSize>>(args);
}
