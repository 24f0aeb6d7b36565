// Ops in which each output depends on one value of each operand. Operands have any strides, so the same
// kernels broadcast, transpose, and write into a slice of a concatenation. A thread takes a run along the
// innermost axis: 16 bytes of the widest operand, in one transaction where that operand is dense.
#include "rounding.cuh"

constexpr int kMaxRank = 6;
constexpr int kByteRun = 16;
constexpr int kFloatRun = 4;

// Axes run from the innermost outwards. The host merges those that it can, so dense tensors have one.
struct Walk {
  int sizes[kMaxRank];
  int rank;
  int threads;
};

struct Operand {
  void* data;
  int strides[kMaxRank];
};

// The run of up to N values that belongs to this thread.
template <int N>
class Cursor {
 public:
  explicit Cursor(const Walk& walk) {
    int rest = thread_in_grid();
#pragma unroll
    for (int axis = 0; axis < kMaxRank; ++axis) {
      index_[axis] = rest;
      if (axis + 1 < walk.rank) {
        const int size = axis == 0 ? ceil_div(walk.sizes[0], N) : walk.sizes[axis];
        index_[axis] = rest % size;
        rest /= size;
      } else {
        rest = 0;
      }
    }
    index_[0] *= N;
    count_ = walk.sizes[0] - index_[0];
  }

  template <class T>
  Run<T, N> read(const Operand& operand) const {
    return load<N>(static_cast<const T*>(operand.data) + offset(operand), count_, operand.strides[0]);
  }

  template <class T>
  void write(const Operand& operand, const Run<T, N>& run) const {
    store(static_cast<T*>(operand.data) + offset(operand), run, count_, operand.strides[0]);
  }

  void write(const Operand& operand, const Encoder& encoder, const Run<float, N>& v) const {
    encoder.write(operand.data, offset(operand), v, count_, operand.strides[0]);
  }

 private:
  int offset(const Operand& operand) const {
    int total = 0;
    for (int axis = 0; axis < kMaxRank; ++axis) total += index_[axis] * operand.strides[axis];
    return total;
  }

  int index_[kMaxRank];
  int count_;
};

struct CopyArguments {
  Walk walk;
  Operand out;
  Operand x;
};

template <class T, int N>
void copy(const CopyArguments& args) {
  if (thread_in_grid() >= args.walk.threads) return;
  const Cursor<N> cursor(args.walk);
  cursor.write(args.out, cursor.template read<T>(args.x));
}

extern "C" __global__ void copy_bytes(CopyArguments args) { copy<u8, kByteRun>(args); }
extern "C" __global__ void copy_words(CopyArguments args) { copy<u32, kFloatRun>(args); }

struct RequantizeArguments {
  Walk walk;
  Operand out;
  Operand x;
  Decoder decoder;
  Encoder encoder;
};

extern "C" __global__ void requantize(RequantizeArguments args) {
  if (thread_in_grid() >= args.walk.threads) return;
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
  if (thread_in_grid() >= args.walk.threads) return;
  const Cursor<kByteRun> cursor(args.walk);
  const auto x = cursor.read<u8>(args.x), y = cursor.read<u8>(args.y);
  Run<float, kByteRun> v;
  for (int i = 0; i < kByteRun; ++i)
    v.at[i] = args.y_decoder.added_to(args.x_decoder.rescaled(x.at[i]), y.at[i]);
  cursor.write(args.out, args.encoder, v);
}

// Scales and zero points are operands that broadcast, so per-axis encodings need no code of their own.
struct QuantizeArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand scale;
  Operand zero_point;
  Encoder encoder;
};

extern "C" __global__ void quantize(QuantizeArguments args) {
  if (thread_in_grid() >= args.walk.threads) return;
  const Cursor<kFloatRun> cursor(args.walk);
  const auto x = cursor.read<float>(args.x), scale = cursor.read<float>(args.scale);
  const auto zero_point = cursor.read<int>(args.zero_point);
  Run<u8, kFloatRun> bytes;
  for (int i = 0; i < kFloatRun; ++i)
    bytes.at[i] = args.encoder.round(x.at[i] / scale.at[i], zero_point.at[i]);
  cursor.write(args.out, bytes);
}

struct DequantizeArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand scale;
  Operand zero_point;
  int flip;
};

template <class Arguments>
Run<float, kFloatRun> real_values(const Cursor<kFloatRun>& cursor, const Arguments& args) {
  const auto x = cursor.read<u8>(args.x);
  const auto scale = cursor.read<float>(args.scale);
  const auto zero_point = cursor.read<int>(args.zero_point);
  Run<float, kFloatRun> v;
  for (int i = 0; i < kFloatRun; ++i)
    v.at[i] = Decoder{args.flip, zero_point.at[i], scale.at[i]}.rescaled(x.at[i]);
  return v;
}

extern "C" __global__ void dequantize(DequantizeArguments args) {
  if (thread_in_grid() >= args.walk.threads) return;
  const Cursor<kFloatRun> cursor(args.walk);
  cursor.write(args.out, real_values(cursor, args));
}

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

extern "C" __global__ void compare(CompareArguments args) {
  if (thread_in_grid() >= args.walk.threads) return;
  const Cursor<kFloatRun> cursor(args.walk);
  const auto x = real_values(cursor, args), y = cursor.read<float>(args.y);
  Run<u8, kFloatRun> truth;
  for (int i = 0; i < kFloatRun; ++i) {
    const int outcome = x.at[i] < y.at[i] ? 0 : x.at[i] == y.at[i] ? 1 : x.at[i] > y.at[i] ? 2 : 3;
    truth.at[i] = (args.answers >> outcome) & 1;
  }
  cursor.write(args.out, truth);
}
