// Ops over the last axis. Sixteen threads share a row, because the rule sums a row in sixteen running totals.
// A row is read once for each pass over it, from L1 after the first, so its length has no limit.
#include "exp.cuh"
#include "fold.cuh"
#include "ptx.cuh"
#include "walk.cuh"

template <class T>
struct Spaced {
  T* first;
  int stride;

  T& operator[](int index) const { return first[index * stride]; }
};

// The walk runs over the rows' first values. Threads past the last row repeat it without writing, since a
// shuffle needs the whole warp.
template <int kLanes = kRowLanes>
class Row {
 public:
  Row(const Walk& walk, int length)
      : length_(length), exists_(index() < walk.runs), cursor_(walk, min(index(), walk.runs - 1)) {}

  template <class T>
  Spaced<const T> of(const Operand& operand, int stride) const {
    return {cursor_.address<const T>(operand), stride};
  }

  template <class Combine, class Value>
  float fold(float neutral, Combine combine, Value value) const {
    return fold_row(lane(), length_, neutral, combine, value);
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
    for (int i = lane(); i < count; i += kLanes) encoder.write(out.data, offset + i, value(i));
  }

  // The same for floats that come four at a time, from values(first, how many are left).
  template <class Values>
  void write_runs(const Operand& out, Values values) const {
    if (!exists_) return;
    float* const row = cursor_.address<float>(out);
    // A batch is read before any of it is written, since the compiler cannot know that they lie apart.
    constexpr int kBatch = 4, kStep = 4 * kLanes;
    for (int first = 4 * lane(); first < length_; first += kBatch * kStep) {
      Run<float, 4> runs[kBatch];
      for (int i = 0, at = first; i < kBatch; ++i, at += kStep) {
        if (at < length_) runs[i] = values(at, length_ - at);
      }
      for (int i = 0, at = first; i < kBatch; ++i, at += kStep) {
        if (at < length_) store(row + at, runs[i], length_ - at);
      }
    }
  }

 private:
  static int index() { return blockIdx.x * (kBlockThreads / kLanes) + threadIdx.x / kLanes; }
  static int lane() { return threadIdx.x % kLanes; }

  const int length_;
  const bool exists_;
  const Cursor<1> cursor_;
};

inline Encoder as_floats() { return {Encoder::kFloats, 0, 0, 0}; }

struct SoftmaxArguments {
  Walk walk;
  Operand out;
  Operand x;
  Operand mask;
  int length;
  int x_stride;
  int mask_stride;
  int masked;
  int normalizes;
  float steps_in_one;
  Encoder encoder;
};

extern "C" __global__ void softmax(SoftmaxArguments args) {
  const Row<> row(args.walk, args.length);
  const auto x = row.of<float>(args.x, args.x_stride), mask = row.of<float>(args.mask, args.mask_stride);
  const auto score = [&](int i) { return args.masked ? x[i] + mask[i] : x[i]; };
  const float highest = row.fold(score(0), [](float a, float b) { return greater(a, b); }, score);
  const auto power = [&](int i) { return polynomial_exp(score(i) - highest); };
  // The highest score's own power is 1, or NaN in a row that has no softmax.
  const float share =
      args.steps_in_one / (args.normalizes ? row.sum(power) : polynomial_exp(highest - highest));
  row.write(args.out, args.encoder, args.length, [&](int i) { return power(i) * share; });
}

struct NormArguments {
  Walk walk;
  Operand out;
  Operand x;
  int length;
  const float* gain;   // Padded to whole runs.
  const float* shift;  // Likewise, or null in an RMS norm.
  float epsilon;
};

// A whole warp takes a row, which has no gaps. Its halves sum alike, and then share the writing.
template <bool kCentered>
void norm(const NormArguments& args) {
  const Row<32> row(args.walk, args.length);
  const auto x = row.of<float>(args.x, 1);
  const float count = static_cast<float>(args.length);
  await_previous_kernel();
  const float mean = kCentered ? row.sum([&](int i) { return x[i]; }) / count : 0.0f;
  const float variance = row.sum([&](int i) { return (x[i] - mean) * (x[i] - mean); }) / count;
  const float scale = 1.0f / sqrtf(variance + args.epsilon);
  row.write_runs(args.out, [&](int first, int left) {
    auto v = load<4>(&x[first], left);
    const auto gain = load_aligned<4>(args.gain + first);
    const auto shift = kCentered ? load_aligned<4>(args.shift + first) : gain;
    for (int i = 0; i < 4; ++i) {
      const float normal = (v.at[i] - mean) * scale;
      v.at[i] = kCentered ? fmaf(normal, gain.at[i], shift.at[i]) : normal * gain.at[i];
    }
    return v;
  });
}

extern "C" __global__ void layer_norm(NormArguments args) { norm<true>(args); }
extern "C" __global__ void rms_norm(NormArguments args) { norm<false>(args); }

struct ReduceArguments {
  Walk walk;
  Operand out;
  Operand x;
  int length;
  int x_stride;
  int maximum;
};

extern "C" __global__ void reduce(ReduceArguments args) {
  const Row<> row(args.walk, args.length);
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
  const Row<> row(args.walk, args.length);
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
