// The ops with 16-bit tensors, but for the copy and the conversions of elementwise.cu. Convs and fcs multiply
// in the 8-bit kernels, between `split_bytes` and `join_sums`.
#include "activation.cuh"
#include "matmul_scalar.cuh"
#include "pooling.cuh"
#include "resize.cuh"
#include "wide.cuh"

struct RescaleArguments {
  enum { kRequantize, kAdd, kMultiply };

  Walk walk;
  Operand out;
  Operand x;
  Operand y;  // For kRequantize, x again.
  int function;
  WideDecoder x_decoder;
  WideDecoder y_decoder;
  WideEncoder encoder;
};

extern "C" __global__ void rescale_wide(RescaleArguments args) {
  await_previous_kernel();
  if (thread_in_grid() >= args.walk.runs) return;
  const WideCursor cursor(args.walk);
  Reals v = args.x_decoder.centered(cursor, args.x);
  const Reals y = args.function == args.kRequantize ? v : args.y_decoder.centered(cursor, args.y);
  for (int i = 0; i < kWideRun; ++i) {
    v.at[i] = (args.function == args.kMultiply ? v.at[i] * y.at[i] : v.at[i]) * args.x_decoder.multiplier;
    if (args.function == args.kAdd) v.at[i] = fmaf(y.at[i], args.y_decoder.multiplier, v.at[i]);
  }
  cursor.write(args.out, args.encoder, v);
}

struct WideLookupArguments {
  Walk walk;
  Operand out;
  Operand x;
  const void* table;  // From the lowest stored value up.
  int entry_size;
  WideDecoder decoder;
};

template <class T>
void look_up(const WideLookupArguments& args) {
  const WideCursor cursor(args.walk);
  const auto x = args.decoder.values(cursor, args.x);
  Run<T, kWideRun> found;
  for (int i = 0; i < kWideRun; ++i)
    found.at[i] = static_cast<const T*>(args.table)[x.at[i] + args.decoder.flip];
  cursor.write(args.out, found);
}

extern "C" __global__ void lookup_wide(WideLookupArguments args) {
  if (thread_in_grid() >= args.walk.runs) return;
  args.entry_size == 1 ? look_up<u8>(args) : args.entry_size == 2 ? look_up<u16>(args) : look_up<u32>(args);
}

struct SplitArguments {
  Walk walk;
  Operand low;
  Operand high;
  Operand x;
  int flip;  // Makes the values unsigned.
};

extern "C" __global__ void split_bytes(SplitArguments args) {
  await_previous_kernel();
  if (thread_in_grid() >= args.walk.runs) return;
  const WideCursor cursor(args.walk);
  const auto x = cursor.read<u16>(args.x);
  Run<u8, kWideRun> low, high;
  for (int i = 0; i < kWideRun; ++i) {
    low.at[i] = static_cast<u8>(x.at[i]);
    high.at[i] = static_cast<u8>((x.at[i] ^ args.flip) >> 8);
  }
  cursor.write(args.low, low);
  cursor.write(args.high, high);
}

// The accumulator is low + high * high_weight + bias.
struct JoinArguments {
  enum { kRescale, kKeepAccumulator, kAdd, kActivate };

  Walk walk;
  Operand out;
  Operand low;
  Operand high;
  Operand bias;
  Operand multipliers;
  Operand first;   // The residual, or an activation's gain.
  Operand second;  // An activation's shift.
  int high_weight;
  int task;
  WideDecoder residual_decoder;
  Curve curve;
  WideEncoder encoder;
};

extern "C" __global__ void __launch_bounds__(kBlockThreads) join_sums(JoinArguments args) {
  await_previous_kernel();
  if (thread_in_grid() >= args.walk.runs) return;
  const WideCursor cursor(args.walk);
  auto low = cursor.read<int>(args.low);
  const auto high = cursor.read<int>(args.high);
  const auto bias = cursor.read<i64>(args.bias);
  Reals v = cursor.read<float>(args.multipliers);
  for (int i = 0; i < kWideRun; ++i) {
    const i64 sum = low.at[i] + static_cast<i64>(high.at[i]) * args.high_weight + bias.at[i];
    low.at[i] = static_cast<int>(sum);
    v.at[i] *= static_cast<float>(sum);
  }
  if (args.task == args.kKeepAccumulator) return cursor.write(args.out, low);
  if (args.task == args.kAdd) {
    const Reals residual = args.residual_decoder.centered(cursor, args.first);
    for (int i = 0; i < kWideRun; ++i)
      v.at[i] = fmaf(residual.at[i], args.residual_decoder.multiplier, v.at[i]);
  } else if (args.task == args.kActivate) {
    args.curve.apply(v, cursor.read<float>(args.first), cursor.read<float>(args.second));
  }
  cursor.write(args.out, args.encoder, v);
}

struct WidePoolArguments {
  PoolWindows windows;
  WideDecoder decoder;
  WideEncoder encoder;
};

struct WideValues {
  template <int N>
  static auto read(const WidePoolArguments& args, int pixel, int channel, int count) {
    return [v = args.decoder.values<N>(args.windows.x, pixel + channel, count)](int i) { return v.at[i]; };
  }
};

struct WideAverage : Average, WideValues {};

struct WideMaximum : Maximum, WideValues {
  template <class Total, int N>
  static void finish(const WidePoolArguments& args, const Corner&, int, const Total (&totals)[N], int offset,
                     int count) {
    Run<u16, N> stored;
    for (int i = 0; i < N; ++i) stored.at[i] = static_cast<u16>(totals[i]);
    store(static_cast<u16*>(args.windows.out) + offset, stored, count);
  }
};

extern "C" __global__ void max_pool_wide_by_thread(WidePoolArguments args) {
  pool_by_thread<WideMaximum, kWideRun>(args);
}

extern "C" __global__ void avg_pool_wide_by_thread(WidePoolArguments args) {
  pool_by_thread<WideAverage, kWideRun>(args);
}

extern "C" __global__ void max_pool_wide_by_block(WidePoolArguments args) {
  pool_by_block<WideMaximum>(args);
}
extern "C" __global__ void avg_pool_wide_by_block(WidePoolArguments args) {
  pool_by_block<WideAverage>(args);
}

struct WideResizeArguments {
  Resampling images;
  WideDecoder decoder;
  WideEncoder encoder;
};

extern "C" __global__ void __launch_bounds__(kBlockThreads) resize_wide(WideResizeArguments args) {
  resample<kWideRun>(args, [&](int pixel, int channel, int count) {
    return args.decoder.centered(args.decoder.values<kWideRun>(args.images.x, pixel + channel, count));
  });
}

struct WideMatmulArguments {
  Walk walk;  // Over the batch.
  Operand out;
  Operand x;
  Operand y;
  Lines rows;
  Lines columns;
  int depth;
  float multiplier;
  WideEncoder encoder;
  WideDecoder x_decoder;
  WideDecoder y_decoder;
};

struct CenteredMatrix {
  const void* data;
  int start;
  const WideDecoder& decoder;

  int operator[](int offset) const { return decoder.value(data, start + offset) - decoder.zero_point; }
};

// Tensor cores have no 16-bit integers, so this sums in 64 bits.
extern "C" __global__ void __launch_bounds__(kBlockThreads) matmul_wide(WideMatmulArguments args) {
  const MatmulBlock block(args);
  const CenteredMatrix x{args.x.data, block.matrix.offset(args.x), args.x_decoder};
  const CenteredMatrix y{args.y.data, block.matrix.offset(args.y), args.y_decoder};
  scalar_matmul<int, i64>(args, block, x, y);
}
