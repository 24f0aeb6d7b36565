// Float rows times weights in blocks. Each group of 32 features of a row is quantized to int8, and gives an
// exact sum with each filter. Those may be found in any order, but they join one chain of multiply-adds.
#include "divisor.cuh"
#include "ptx.cuh"
#include "rounding.cuh"
#include "tile.cuh"

constexpr int kGroupLanes = 8;  // That quantize a group together, a word each.
constexpr float kRowSteps = 127, kLeastMagnitude = 0x1p-100f;

using BlockTile = Tile<64, 128>;

// No group reaches into a second block, so a block's last one may be short.
struct GroupedRows {
  const float* data;
  int rows;
  int stride;
  int features;
  int block_size;
  int groups;
  Divisor block_groups;
};

// Weights are signed, and the filters are padded to panels of 32, in the order of BlockTile::column_on.
struct BlockWeights {
  const Chunk* chunks;             // [panels][groups][bits / 4][32]
  const float* scales;             // [blocks][columns]
  const signed char* zero_points;  // Likewise, or null. Those of 4 bits are in the high nibble.
  int filters;
  int columns;
};

// One group of 32 rows, as the lanes of a warp take it for mma. Row 8i + g is at [g].at[i].
struct QuantizedGroup {
  Chunk fragments[2][32];
  Run<float, 4> steps[8];
  Run<int, 4> totals[8];
};

struct BlockFcArguments {
  GroupedRows x;
  QuantizedGroup* quantized;  // [rows / 32][groups], for tensor cores.
  BlockWeights weights;
  float* out;

  // Where a group's scale and zero point are.
  int cell(int group, int filter) const { return x.block_groups.divide(group) * weights.columns + filter; }
};

struct QuantizedWord {
  u32 word;
  float step;
};

// This lane's four features of a group, with zeros past its end.
inline QuantizedWord quantize(const GroupedRows& x, int row, int group) {
  int block = group;
  const int within = 4 * (x.block_groups.take_remainder(block) * kGroupLanes + threadIdx.x % kGroupLanes);
  const int first = block * x.block_size + within, count = min(x.block_size - within, x.features - first);
  float v[4], largest = kLeastMagnitude;
  for (int i = 0; i < 4; ++i) v[i] = i < count ? x.data[row * x.stride + first + i] : 0.0f;
  for (const float value : v) largest = greater(largest, fabsf(value));
  for (int half = kGroupLanes / 2; half > 0; half /= 2)
    largest = greater(largest, __shfl_xor_sync(~0u, largest, half));
  const float multiplier = kRowSteps / largest;
  u32 word = 0;
  for (int i = 0; i < 4; ++i)
    word |= (__float_as_int(fmaxf(v[i] * multiplier, -kRowSteps) + kRounder) & 0xffu) << 8 * i;
  return {word, largest / kRowSteps};
}

// A nibble is read as the top of a byte, which keeps its sign and makes sums 16 times too large. They start
// from the bits of kOrigin, whose last place is worth that much less, and so need no conversion to float.
template <int kBits>
struct Format {
  static constexpr int kPlanes = kBits / 4;
  static constexpr float kOrigin = kBits == 4 ? kRounder / 16 : kRounder;

  // From one word of each plane, four weights of a group's first half, or of its second.
  static u32 half(int which, u32 first_plane, u32 last_plane) {
    if (kBits == 8) return which ? last_plane : first_plane;
    return (which ? first_plane : first_plane << 4) & 0xf0f0f0f0;
  }

  static const Chunk* group(const BlockFcArguments& args, int panel, int group) {
    return args.weights.chunks + (panel * args.x.groups + group) * kPlanes * kWarpColumns;
  }

  static int start(int zero_point, int total) { return __float_as_int(kOrigin) - zero_point * total; }
  static float real(int sum) { return __int_as_float(sum) - kOrigin; }
};

// For a few rows, where reading the weights takes the time. A block has one row and one panel, a filter to a
// lane. In each pass a warp sums four groups, and the first warp then chains all 32.
template <int kBits>
void gemv(const BlockFcArguments& args) {
  using F = Format<kBits>;
  constexpr int kPassGroups = kBlockThreads / kGroupLanes, kWarpGroups = 32 / kGroupLanes;
  __shared__ Run<u32, kGroupLanes> inputs[kPassGroups];
  __shared__ float steps[kPassGroups];
  __shared__ Run<float, 2> terms[kPassGroups][kWarpColumns];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, groups = args.x.groups;
  const int row = blockIdx.x % args.x.rows, panel = blockIdx.x / args.x.rows;
  const int filter = panel * kWarpColumns + lane;

  struct {
    Chunk planes[F::kPlanes];
    float scale;
    int zero_point;
  } held[kWarpGroups] = {};
  const auto fetch = [&](int first) {
#pragma unroll
    for (int i = 0; i < kWarpGroups; ++i) {
      const int group = first + warp * kWarpGroups + i;
      if (group >= groups) continue;
      const Chunk* chunks = F::group(args, panel, group) + BlockTile::column_on(lane);
      for (int plane = 0; plane < F::kPlanes; ++plane) held[i].planes[plane] = chunks[plane * kWarpColumns];
      const int cell = args.cell(group, filter);
      held[i].scale = args.weights.scales[cell];
      if (args.weights.zero_points) held[i].zero_point = args.weights.zero_points[cell];
    }
  };

  fetch(0);
  await_previous_kernel();
  float y = 0;
  for (int first = 0; first < groups; first += kPassGroups) {
    const int own = threadIdx.x / kGroupLanes;
    const auto [word, step] = quantize(args.x, row, min(first + own, groups - 1));
    inputs[own].at[threadIdx.x % kGroupLanes] = word;
    if (threadIdx.x % kGroupLanes == 0) steps[own] = step;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kWarpGroups; ++i) {
      const int group = warp * kWarpGroups + i;
      const auto x = inputs[group];
      int total = 0;
      if (args.weights.zero_points) {
        for (const u32 four : x.at) total = dp4a<true>(four, repeated(1), total);
      }
      int sum = F::start(held[i].zero_point, total);
      const Chunk &low = held[i].planes[0], &high = held[i].planes[F::kPlanes - 1];
      for (int w = 0; w < kGroupLanes; ++w)
        sum = dp4a<true>(x.at[w], F::half(w / 4, low.at[w % 4], high.at[w % 4]), sum);
      terms[group][lane] = {{F::real(sum), steps[group] * held[i].scale}};
    }
    fetch(first + kPassGroups);
    __syncthreads();
    if (warp > 0) continue;
#pragma unroll 8
    for (int group = 0; group < min(kPassGroups, groups - first); ++group) {
      const auto term = terms[group][lane];
      y = fmaf(term.at[0], term.at[1], y);
    }
  }
  if (warp == 0 && filter < args.weights.filters) args.out[row * args.weights.filters + filter] = y;
}

extern "C" __global__ void __launch_bounds__(kBlockThreads) block_gemv_int4(BlockFcArguments args) {
  gemv<4>(args);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads) block_gemv_int8(BlockFcArguments args) {
  gemv<8>(args);
}

#if __CUDA_ARCH__ >= 750
#include "mma.cuh"

// A block fills one QuantizedGroup. Rows past the end repeat the last.
extern "C" __global__ void quantize_groups(BlockFcArguments args) {
  await_previous_kernel();
  const int row = threadIdx.x / kGroupLanes, w = threadIdx.x % kGroupLanes;
  const int first_row = blockIdx.x / args.x.groups * 32, group = blockIdx.x % args.x.groups;
  const auto [word, step] = quantize(args.x, min(first_row + row, args.x.rows - 1), group);
  float total = static_cast<float>(dp4a<true>(word, repeated(1), 0));
  for (int half = kGroupLanes / 2; half > 0; half /= 2) total += __shfl_xor_sync(~0u, total, half);
  QuantizedGroup& out = args.quantized[blockIdx.x];
  out.fragments[row / 16][row % 8 * 4 + w % 4].at[w / 4 * 2 + row / 8 % 2] = word;
  if (w > 0) return;
  out.steps[row % 8].at[row / 8] = step;
  out.totals[row % 8].at[row / 8] = static_cast<int>(total);
}

// What a lane needs of one group, for a warp's 32 rows and one panel.
template <int kBits>
struct GroupOperands {
  using F = Format<kBits>;

  Chunk a[2];
  u32 b[F::kPlanes][4];
  Run<float, 4> steps;
  Run<float, kThreadColumns> scales;

  GroupOperands(const BlockFcArguments& args, const QuantizedGroup* rows, int column, int group) {
    const int lane = threadIdx.x % 32;
    for (int half = 0; half < 2; ++half) a[half] = rows[group].fragments[half][lane];
    const u32* words = reinterpret_cast<const u32*>(F::group(args, column / kWarpColumns, group));
    for (int i = 0; i < 4 * F::kPlanes; ++i) b[i / 4][i % 4] = words[32 * i + lane];
    steps = rows[group].steps[lane / 4];
    scales = load_aligned<kThreadColumns>(args.weights.scales + args.cell(group, column));
  }

  void add_to(Run<float, kThreadColumns> (&y)[4], const Run<signed char, kThreadColumns>& zero_points,
              const Run<int, 4>& totals) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const u32 low = b[0][j], high = b[F::kPlanes - 1][j];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto row = [&](int i) { return 2 * half + i / 2; };
        const auto column = [&](int i) { return 2 * j + i % 2; };
        int sums[4];
        for (int i = 0; i < 4; ++i) sums[i] = F::start(zero_points.at[column(i)], totals.at[row(i)]);
        mma<true>(a[half], F::half(0, low, high), F::half(1, low, high), sums, sums + 2);
        for (int i = 0; i < 4; ++i) {
          float& chain = y[row(i)].at[column(i)];
          chain = fmaf(F::real(sums[i]), steps.at[row(i)] * scales.at[column(i)], chain);
        }
      }
    }
  }
};

// For many rows. The rule asks three float instructions for each sum of an mma, which leaves time to load
// the fragments through L1. So nothing passes through shared memory.
template <int kBits>
void gemm(const BlockFcArguments& args) {
  await_previous_kernel();
  const BlockTile tile;
  const int down = ceil_div(args.x.rows, BlockTile::kRows), groups = args.x.groups;
  const int first_row = blockIdx.x % down * BlockTile::kRows;
  const int column = blockIdx.x / down * BlockTile::kColumns + tile.first_summed_column();
  if (first_row + tile.warp_row >= args.x.rows || column >= args.weights.columns) return;
  const QuantizedGroup* rows = args.quantized + (first_row + tile.warp_row) / 32 * groups;
  const auto fetch = [&](int group) { return GroupOperands<kBits>(args, rows, column, group); };

  Run<float, kThreadColumns> y[BlockTile::kThreadRows] = {};
  if (args.weights.zero_points) {  // They take the registers that would hold the next group.
#pragma unroll 1
    for (int group = 0; group < groups; ++group) {
      const auto zero_points =
          load_aligned<kThreadColumns>(args.weights.zero_points + args.cell(group, column));
      fetch(group).add_to(y, zero_points, rows[group].totals[tile.lane / 4]);
    }
  } else {
    auto next = fetch(0);
#pragma unroll kBits == 4 ? 2 : 1
    for (int group = 0; group < groups; ++group) {
      const auto current = next;
      next = fetch(min(group + 1, groups - 1));
      current.add_to(y, {}, {});
    }
  }
#pragma unroll
  for (int i = 0; i < BlockTile::kThreadRows; ++i) {
    const int row = first_row + tile.summed_row(i), left = args.weights.filters - column;
    if (row < args.x.rows && left > 0) store(args.out + row * args.weights.filters + column, y[i], left);
  }
}

constexpr int kResident = __CUDA_ARCH__ < 800 ? 1 : 2;  // Blocks on a multiprocessor. Turing would spill.

extern "C" __global__ void __launch_bounds__(kBlockThreads, kResident)
    block_gemm_int4(BlockFcArguments args) {
  gemm<4>(args);
}

extern "C" __global__ void __launch_bounds__(kBlockThreads, kResident)
    block_gemm_int8(BlockFcArguments args) {
  gemm<8>(args);
}

#endif  // __CUDA_ARCH__ >= 750
