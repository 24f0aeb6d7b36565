// Ops over the last axis. Sixteen threads share a row, because the rule sums a row in sixteen running totals.
// A row is read once for each pass over it, from L1 after the first, so its length has no limit.
#include "walk.cuh"

constexpr int kRowLanes = 16;

template <class T>
struct Spaced {
  T* first;
  int stride;

  T& operator[](int index) const { return first[index * stride]; }
};

// The walk runs over the rows' first values. Threads past the last row repeat it without writing, since a
// shuffle needs the whole warp.
class Row {
 public:
  Row(const Walk& walk, int length)
      : length_(length), exists_(index() < walk.runs), cursor_(walk, min(index(), walk.runs - 1)) {}

  template <class T>
  Spaced<const T> of(const Operand& operand, int stride) const {
    return {cursor_.address<const T>(operand), stride};
  }

  // Combines value(0), value(1) and so on, in the rule's order. Every lane gets the result.
  template <class Combine, class Value>
  float fold(float neutral, Combine combine, Value value) const {
    float total = neutral;
#pragma unroll 4
    for (int i = lane(); i < length_; i += kRowLanes) total = combine(total, value(i));
    for (int half = kRowLanes / 2; half > 0; half /= 2)
      total = combine(total, __shfl_xor_sync(~0u, total, half));
    return total;
  }

  template <class Value>
  float sum(Value value) const {
    return fold(0.0f, [](float a, float b) { return a + b; }, value);
  }

  // Writes value(0) to value(count - 1) into this row of `out`, which has no gaps.
  template <class Value>
  void write(const Operand& out, const Encoder& encoder, int count, Value value) const {
    if (!exists_) return;
    const int offset = cursor_.offset(out);
    for (int i = lane(); i < count; i += kRowLanes) encoder.write(out.data, offset + i, value(i));
  }

 private:
  static int index() { return blockIdx.x * (kBlockThreads / kRowLanes) + threadIdx.x / kRowLanes; }
  static int lane() { return threadIdx.x % kRowLanes; }

  const int length_;
  const bool exists_;
  const Cursor<1> cursor_;
};

inline Encoder as_floats() { return {Encoder::kFloats, 0, 0, 0}; }

// For x up to 0, as the rule computes it.
inline float polynomial_exp(float x) {
  const float shifted = x * 1.44269504f + kRounder, n = shifted - kRounder;
  const float r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, x));
  float power = 1.0f / 720;
  power = fmaf(power, r, 1.0f / 120);
  power = fmaf(power, r, 1.0f / 24);
  power = fmaf(power, r, 1.0f / 6);
  power = fmaf(power, r, 0.5f);
  power = fmaf(power, r, 1.0f);
  power = fmaf(power, r, 1.0f);
  const float two_to_the_n = __int_as_float((static_cast<u32>(__float_as_int(shifted)) + 127) << 23);
  return x < -80.0f ? 0.0f : power * two_to_the_n;
}

struct SoftmaxArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand mask;
  int length;
  int x_stride;
  int mask_stride;
  int masked;
  float steps_in_one;
  Encoder encoder;
};

extern "C" __global__ void softmax(SoftmaxArguments args) {
  const Row row(args.walk, args.length);
  const auto x = row.of<float>(args.x, args.x_stride), mask = row.of<float>(args.mask, args.mask_stride);
  const auto score = [&](int i) { return args.masked ? x[i] + mask[i] : x[i]; };
  const float highest = row.fold(score(0), [](float a, float b) { return greater(a, b); }, score);
  const auto power = [&](int i) { return polynomial_exp(score(i) - highest); };
  const float share = args.steps_in_one / row.sum(power);
  row.write(args.out, args.encoder, args.length, [&](int i) { return power(i) * share; });
}

struct LayerNormArguments {
  Walk walk;
  Operand out;
  Operand x;
  int length;
  int x_stride;
  const float* gain;
  const float* shift;
  float epsilon;
};

extern "C" __global__ void layer_norm(LayerNormArguments args) {
  const Row row(args.walk, args.length);
  const auto x = row.of<float>(args.x, args.x_stride);
  const float count = static_cast<float>(args.length);
  const float mean = row.sum([&](int i) { return x[i]; }) / count;
  const float variance = row.sum([&](int i) { return (x[i] - mean) * (x[i] - mean); }) / count;
  const float scale = 1.0f / sqrtf(variance + args.epsilon);
  row.write(args.out, as_floats(), args.length,
            [&](int i) { return fmaf((x[i] - mean) * scale, args.gain[i], args.shift[i]); });
}

struct ReduceArguments {
  Walk walk;
  Operand out;
  Operand x;
  int length;
  int x_stride;
  int maximum;
};

extern "C" __global__ void reduce(ReduceArguments args) {
  const Row row(args.walk, args.length);
  const auto x = row.of<float>(args.x, args.x_stride);
  const auto pick = [&](float a, float b) { return args.maximum ? greater(a, b) : lesser(a, b); };
  const float extreme = row.fold(x[0], pick, [&](int i) { return x[i]; });
  row.write(args.out, as_floats(), 1, [&](int) { return extreme; });
}

// A scale or zero point that may vary along either axis of a table.
struct PerCell {
  const void* data;
  int row_stride;
  int column_stride;

  template <class T>
  Spaced<const T> row(int index) const {
    return {static_cast<const T*>(data) + index * row_stride, column_stride};
  }
};

struct GatherArguments {
  Walk walk;
  Operand out;
  Operand indices;
  int long_indices;
  int rows;
  int length;
  int flip;
  const u8* table;
  PerCell scale;
  PerCell zero_point;
  int* out_of_range;
};

extern "C" __global__ void gather(GatherArguments args) {
  const Row row(args.walk, args.length);
  const i64 asked = args.long_indices ? row.of<i64>(args.indices, 0)[0] : row.of<int>(args.indices, 0)[0];
  if (asked < -args.rows || asked >= args.rows) {
    *args.out_of_range = 1;
    return;
  }
  const int index = static_cast<int>(asked < 0 ? asked + args.rows : asked);
  const u8* stored = args.table + index * args.length;
  const auto scale = args.scale.row<float>(index);
  const auto zero_point = args.zero_point.row<int>(index);
  row.write(args.out, as_floats(), args.length,
            [&](int i) { return Decoder{args.flip, zero_point[i], scale[i]}.rescaled(stored[i]); });
}
