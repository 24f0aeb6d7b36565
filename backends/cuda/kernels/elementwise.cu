// Ops in which each output depends on one value of each operand. Operands have any strides, so the same
// kernels broadcast, transpose, and write into a slice of a concatenation. A thread takes a run along the
// innermost axis: 16 bytes of the widest operand, in one transaction where that operand is dense.
#include "activation.cuh"
#include "exp.cuh"
#include "ptx.cuh"
#include "walk.cuh"

constexpr int kByteRun = 16;
constexpr int kFloatRun = 4;

struct CopyArguments {
  Walk walk;
  Operand out;
  Operand x;
};

template <class T, int N>
void copy(const CopyArguments& args) {
  await_previous_kernel();
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<N> cursor(args.walk);
  cursor.write(args.out, cursor.template read<T>(args.x));
}

extern "C" __global__ void copy_bytes(CopyArguments args) { copy<u8, kByteRun>(args); }
extern "C" __global__ void copy_few_bytes(CopyArguments args) { copy<u8, 4>(args); }  // As of an RGB pixel.
extern "C" __global__ void copy_shorts(CopyArguments args) { copy<u16, 8>(args); }
extern "C" __global__ void copy_words(CopyArguments args) { copy<u32, kFloatRun>(args); }
extern "C" __global__ void copy_longs(CopyArguments args) { copy<i64, 2>(args); }

struct RequantizeArguments {
  Walk walk;
  Operand out;
  Operand x;
  Decoder decoder;
  Encoder encoder;
};

extern "C" __global__ void requantize(RequantizeArguments args) {
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<kByteRun> cursor(args.walk);
  auto run = cursor.read<u8>(args.x);
  for (u8& value : run.at) value = args.encoder.round(args.decoder.rescaled(value), args.encoder.zero_point);
  cursor.write(args.out, run);
}

struct AddArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand y;
  Decoder x_decoder;
  Decoder y_decoder;
  Encoder encoder;
};

extern "C" __global__ void add(AddArguments args) {
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<kByteRun> cursor(args.walk);
  const auto x = cursor.read<u8>(args.x), y = cursor.read<u8>(args.y);
  Run<float, kByteRun> v;
  for (int i = 0; i < kByteRun; ++i)
    v.at[i] = args.y_decoder.added_to(args.x_decoder.rescaled(x.at[i]), y.at[i]);
  cursor.write(args.out, args.encoder, v);
}

struct MulArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand y;
  Decoder x_decoder;
  Decoder y_decoder;
  float multiplier;
  Encoder encoder;
};

extern "C" __global__ void mul(MulArguments args) {
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<kByteRun> cursor(args.walk);
  const auto x = cursor.read<u8>(args.x), y = cursor.read<u8>(args.y);
  Run<float, kByteRun> v;
  for (int i = 0; i < kByteRun; ++i)
    v.at[i] = args.x_decoder.centered(x.at[i]) * args.y_decoder.centered(y.at[i]) * args.multiplier;
  cursor.write(args.out, args.encoder, v);
}

struct LookupArguments {
  Walk walk;
  Operand out;
  Operand x;
  const void* table;  // In the order of the stored bytes.
};

template <class T>
void lookup(const LookupArguments& args) {
  static_assert(kBlockThreads == 256, "each thread fetches one entry");
  __shared__ T table[256];
  table[threadIdx.x] = static_cast<const T*>(args.table)[threadIdx.x];
  __syncthreads();
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<kByteRun> cursor(args.walk);
  const auto x = cursor.read<u8>(args.x);
  Run<T, kByteRun> found;
  for (int i = 0; i < kByteRun; ++i) found.at[i] = table[x.at[i]];
  cursor.write(args.out, found);
}

extern "C" __global__ void lookup_bytes(LookupArguments args) { lookup<u8>(args); }
extern "C" __global__ void lookup_words(LookupArguments args) { lookup<u32>(args); }

// Scales and zero points are operands that broadcast, so per-axis encodings need no code of their own.
struct QuantizeArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand scale;
  Operand zero_point;
  Encoder encoder;
};

template <class Stored>
void quantize(const QuantizeArguments& args) {
  await_previous_kernel();
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<kFloatRun> cursor(args.walk);
  const auto x = cursor.read<float>(args.x), scale = cursor.read<float>(args.scale);
  const auto zero_point = cursor.read<int>(args.zero_point);
  Run<Stored, kFloatRun> stored;
  for (int i = 0; i < kFloatRun; ++i)
    stored.at[i] = args.encoder.round<Stored>(x.at[i] / scale.at[i], zero_point.at[i]);
  cursor.write(args.out, stored);
}

extern "C" __global__ void quantize_bytes(QuantizeArguments args) { quantize<u8>(args); }
extern "C" __global__ void quantize_shorts(QuantizeArguments args) { quantize<u16>(args); }

struct DequantizeArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand scale;
  Operand zero_point;
  int flip;
};

template <class Stored, class Arguments>
Run<float, kFloatRun> float_values(const Cursor<kFloatRun>& cursor, const Arguments& args) {
  const auto x = cursor.read<Stored>(args.x);
  const auto scale = cursor.read<float>(args.scale);
  const auto zero_point = cursor.read<int>(args.zero_point);
  Run<float, kFloatRun> v;
  for (int i = 0; i < kFloatRun; ++i)
    v.at[i] = Decoder{args.flip, zero_point.at[i], scale.at[i]}.rescaled(x.at[i]);
  return v;
}

template <class Stored>
void dequantize(const DequantizeArguments& args) {
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<kFloatRun> cursor(args.walk);
  cursor.write(args.out, float_values<Stored>(cursor, args));
}

extern "C" __global__ void dequantize_bytes(DequantizeArguments args) { dequantize<u8>(args); }
extern "C" __global__ void dequantize_shorts(DequantizeArguments args) { dequantize<u16>(args); }

struct CompareArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand scale;
  Operand zero_point;
  Operand y;
  int flip;
  int answers;  // One bit for each outcome, from the lowest: less, equal, greater, unordered.
};

template <class Stored>
void compare(const CompareArguments& args) {
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<kFloatRun> cursor(args.walk);
  const auto x = float_values<Stored>(cursor, args), y = cursor.read<float>(args.y);
  Run<u8, kFloatRun> truth;
  for (int i = 0; i < kFloatRun; ++i) {
    const int outcome = x.at[i] < y.at[i] ? 0 : x.at[i] == y.at[i] ? 1 : x.at[i] > y.at[i] ? 2 : 3;
    truth.at[i] = (args.answers >> outcome) & 1;
  }
  cursor.write(args.out, truth);
}

extern "C" __global__ void compare_bytes(CompareArguments args) { compare<u8>(args); }
extern "C" __global__ void compare_shorts(CompareArguments args) { compare<u16>(args); }

struct ArithmeticArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand y;  // For a function of one value, x again.
  int function;
};

// The cases are in the order of FUNCTIONS in elementwise.py.
inline float calculate(int function, float x, float y) {
  switch (function) {
    case 0:
      return x + y;
    case 1:
      return x - y;
    case 2:
      return x * y;
    case 3:
      return x / y;
    case 4:
      return lesser(x, y);
    case 5:
      return greater(x, y);
    case 6:
      return fabsf(x);
    case 7:
      return rintf(x);
    default:
      return sqrtf(x);
  }
}

extern "C" __global__ void arithmetic(ArithmeticArguments args) {
  await_previous_kernel();
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<kFloatRun> cursor(args.walk);
  auto x = cursor.read<float>(args.x);
  const auto y = cursor.read<float>(args.y);
  for (int i = 0; i < kFloatRun; ++i) x.at[i] = calculate(args.function, x.at[i], y.at[i]);
  cursor.write(args.out, x);
}

struct GateArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand gain;
  Operand shift;
  Curve curve;
  Encoder encoder;
};

extern "C" __global__ void gate(GateArguments args) {
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<kFloatRun> cursor(args.walk);
  auto v = cursor.read<float>(args.x);
  args.curve.apply(v, cursor.read<float>(args.gain), cursor.read<float>(args.shift));
  cursor.write(args.out, args.encoder, v);
}

struct ActivationArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand alpha;
  float beta;
  int function;
};

inline float sigmoid(float x) {
  const float power = polynomial_exp(-fabsf(x));
  return (x < 0 ? power : 1.0f) / (1 + power);
}

inline float hyperbolic_tangent(float x) {
  const float drop = polynomial_expm1(-2 * fabsf(x));
  return copysignf(drop / (2 + drop), x);
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series converges fast.
inline float softplus(float x) {
  const float power = polynomial_exp(-fabsf(x)), t = power / (2 + power);
  float series = 2.0f / 13;
#pragma unroll
  for (int odd = 11; odd > 0; odd -= 2) series = fmaf(series, t * t, 2.0f / odd);
  return fmaf(t, series, greater(x, 0));
}

// The cases are in the order of ACTIVATIONS in operators/float_ops.py.
inline float activate(int function, float x, float alpha, float beta) {
  switch (function) {
    case 0:
      return sigmoid(x);
    case 1:
      return x * sigmoid(alpha * x);
    case 2:
      return hyperbolic_tangent(x);
    case 3:
      return lesser(greater(alpha * x + beta, 0), 1);
    case 4:
      return x < 0 ? alpha * x : x;
    case 5:
      return beta * (x < 0 ? alpha * polynomial_expm1(x) : x);
    case 6:
      return softplus(x);
    default:
      return x * hyperbolic_tangent(softplus(x));
  }
}

extern "C" __global__ void activation(ActivationArguments args) {
  await_previous_kernel();
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<kFloatRun> cursor(args.walk);
  auto x = cursor.read<float>(args.x);
  const auto alpha = cursor.read<float>(args.alpha);
#pragma unroll
  for (int i = 0; i < kFloatRun; ++i) x.at[i] = activate(args.function, x.at[i], alpha.at[i], args.beta);
  cursor.write(args.out, x);
}
