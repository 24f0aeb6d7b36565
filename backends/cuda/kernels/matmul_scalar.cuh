// The product of two matrices whose values neither tensor cores nor dp4a take. Each result is one chain of
// multiply-adds, in the order of the depth. A thread owns four rows by four columns of its block's tile.
#pragma once

#include "matmul.cuh"

constexpr int kScalarStep = 16;
constexpr int kThreadSide = 4;

// One step of a tile's lines. The spare run spreads a thread's neighbours over the banks.
template <class T>
using ScalarStage = Run<T, kThreadSide>[kScalarStep][kMatmulSize / kThreadSide + 1];

template <class T, class Matrix>
void fill(ScalarStage<T>& stage, Matrix matrix, const Lines& lines, int first_line, int first, int depth) {
#pragma unroll
  for (int i = threadIdx.x; i < kScalarStep * kMatmulSize; i += kBlockThreads) {
    // Neighbouring threads go the way that memory does.
    const bool along_depth = lines.depth_stride == 1;
    const int k = along_depth ? i % kScalarStep : i / kMatmulSize;
    const int line = along_depth ? i / kScalarStep : i % kMatmulSize;
    const int at = lines.offset(first_line + line) + min(first + k, depth - 1) * lines.depth_stride;
    stage[k][line / kThreadSide].at[line % kThreadSide] = matrix[at];
  }
}

inline float multiply_add(float a, float b, float sum) { return fmaf(a, b, sum); }
inline i64 multiply_add(int a, int b, i64 sum) { return static_cast<i64>(a) * b + sum; }

// x[offset] and y[offset] are values of type T in this block's matrices.
template <class T, class Sum, class Arguments, class Matrix>
void scalar_matmul(const Arguments& args, const MatmulBlock& block, Matrix x, Matrix y) {
  __shared__ ScalarStage<T> rows[2], columns[2];
  const int down = threadIdx.x / (kMatmulSize / kThreadSide),
            across = threadIdx.x % (kMatmulSize / kThreadSide);

  Run<Sum, kThreadSide> sums[kThreadSide] = {};
  for (int first = 0; first < args.depth; first += kScalarStep) {
    const int half = first / kScalarStep % 2;
    fill<T>(rows[half], x, args.rows, block.first_row, first, args.depth);
    fill<T>(columns[half], y, args.columns, block.first_column, first, args.depth);
    __syncthreads();  // One barrier is enough: a warp that runs ahead writes to the other half.
    for (int k = 0; k < min(kScalarStep, args.depth - first); ++k) {
      const auto a = rows[half][k][down], b = columns[half][k][across];
      for (int i = 0; i < kThreadSide; ++i) {
        for (int j = 0; j < kThreadSide; ++j) sums[i].at[j] = multiply_add(a.at[i], b.at[j], sums[i].at[j]);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kThreadSide; ++i) {
    Run<float, kThreadSide> products;
    for (int j = 0; j < kThreadSide; ++j) products.at[j] = static_cast<float>(sums[i].at[j]);
    block.write(args, down * kThreadSide + i, across * kThreadSide, products);
  }
}
