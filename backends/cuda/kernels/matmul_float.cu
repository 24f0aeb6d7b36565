// The product of two float32 matrices. Each result is one chain of fused multiply-adds, in the order of the
// depth, as the rule asks. A thread owns four rows by four columns of its block's tile.
#include "matmul.cuh"

constexpr int kFloatStep = 16;
constexpr int kThreadSide = 4;

// One step of a tile's lines. The spare run spreads a thread's neighbours over the banks.
using FloatStage = Run<float, kThreadSide>[kFloatStep][kMatmulSize / kThreadSide + 1];

inline void fill(FloatStage& stage, const float* matrix, const Lines& lines, int first_line, int first,
                 int depth) {
#pragma unroll
  for (int i = threadIdx.x; i < kFloatStep * kMatmulSize; i += kBlockThreads) {
    // Neighbouring threads go the way that memory does.
    const bool along_depth = lines.depth_stride == 1;
    const int k = along_depth ? i % kFloatStep : i / kMatmulSize;
    const int line = along_depth ? i / kFloatStep : i % kMatmulSize;
    const int at = lines.offset(first_line + line) + min(first + k, depth - 1) * lines.depth_stride;
    stage[k][line / kThreadSide].at[line % kThreadSide] = matrix[at];
  }
}

extern "C" __global__ void __launch_bounds__(kBlockThreads) matmul_float(MatmulArguments args) {
  __shared__ FloatStage rows[2], columns[2];
  const MatmulBlock block(args);
  const float* x = block.matrix.address<const float>(args.x);
  const float* y = block.matrix.address<const float>(args.y);
  const int down = threadIdx.x / (kMatmulSize / kThreadSide),
            across = threadIdx.x % (kMatmulSize / kThreadSide);

  Run<float, kThreadSide> sums[kThreadSide] = {};
  for (int first = 0; first < args.depth; first += kFloatStep) {
    const int half = first / kFloatStep % 2;
    fill(rows[half], x, args.rows, block.first_row, first, args.depth);
    fill(columns[half], y, args.columns, block.first_column, first, args.depth);
    __syncthreads();  // One barrier is enough: a warp that runs ahead writes to the other half.
    for (int k = 0; k < min(kFloatStep, args.depth - first); ++k) {
      const auto a = rows[half][k][down], b = columns[half][k][across];
      for (int i = 0; i < kThreadSide; ++i) {
        for (int j = 0; j < kThreadSide; ++j) sums[i].at[j] = fmaf(a.at[i], b.at[j], sums[i].at[j]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kThreadSide; ++i)
    block.write(args, down * kThreadSide + i, across * kThreadSide, sums[i]);
}
