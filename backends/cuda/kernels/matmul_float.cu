// The product of two float32 matrices.
#include "matmul_scalar.cuh"

extern "C" __global__ void __launch_bounds__(kBlockThreads) matmul_float(MatmulArguments args) {
  const MatmulBlock block(args);
  const float* x = block.matrix.address<const float>(args.x);
  const float* y = block.matrix.address<const float>(args.y);
  scalar_matmul<float, float>(args, block, x, y);
}
