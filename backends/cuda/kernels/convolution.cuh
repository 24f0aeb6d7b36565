// What the dense and the depthwise convolutions share: reading a window, and the fused epilogue.
#pragma once

#include "gate.cuh"
#include "geometry.cuh"
#include "rounding.cuh"

// Some neighbouring channels at one place in the window. The host lists the taps in the order of the packed
// weights, so no kernel knows about window sizes or dilation.
struct alignas(16) Tap {
  Point shift;
  int channel;
};

struct Image {
  const u8* data;
  const u8* padding;  // 16 zero points.
  const Tap* taps;
  Geometry geometry;

  // Padding is read from memory like any pixel, which keeps loads free of branches.
  const u8* locate(const Origin& origin, const Tap& tap, int first_channel) const {
    const Point p{origin.corner.z + tap.shift.z, origin.corner.y + tap.shift.y,
                  origin.corner.x + tap.shift.x};
    return geometry.contains(p) ? data + geometry.offset(origin.image, p) + first_channel + tap.channel
                                : padding;
  }
};

struct Epilogue {
  enum { kRescale, kKeepAccumulator, kAddBytes, kAddFloats, kGate };

  int task;
  int channels;
  void* out;
  const int* bias;  // Where sums start: the accumulator of an input whose bytes are all 0.
  const float* multipliers;
  const void* residual;  // Laid out like `out`.
  const float* gain;
  const float* shift;
  Decoder residual_decoder;
  Curve curve;
  Encoder encoder;
};

// Turns the sums of N neighbouring channels into outputs, for one pixel after another.
template <int N>
class Finisher {
 public:
  // `column` counts in the padded order of the packed weights; `count` of the channels exist.
  Finisher(const Epilogue& epilogue, int column, int channel, int count)
      : epilogue_(epilogue),
        multipliers_(load_aligned<N>(epilogue.multipliers + column)),
        column_(column),
        channel_(channel),
        count_(count) {}

  void operator()(int pixel, const Run<int, N>& sums) const {
    const int offset = pixel * epilogue_.channels + channel_;
    if (epilogue_.task == Epilogue::kKeepAccumulator) {
      return store(static_cast<int*>(epilogue_.out) + offset, sums, count_);
    }

    Run<float, N> v;
    for (int i = 0; i < N; ++i) v.at[i] = static_cast<float>(sums.at[i]) * multipliers_.at[i];
    const Decoder& decoder = epilogue_.residual_decoder;
    if (epilogue_.task == Epilogue::kAddBytes) {
      const auto residual = load<N>(static_cast<const u8*>(epilogue_.residual) + offset, count_);
      for (int i = 0; i < N; ++i) v.at[i] = decoder.added_to(v.at[i], residual.at[i]);
    } else if (epilogue_.task == Epilogue::kAddFloats) {
      const auto residual = load<N>(static_cast<const float*>(epilogue_.residual) + offset, count_);
      for (int i = 0; i < N; ++i) v.at[i] = fmaf(residual.at[i], decoder.multiplier, v.at[i]);
    } else if (epilogue_.task == Epilogue::kGate) {
      epilogue_.curve.apply(v, load_aligned<N>(epilogue_.gain + column_),
                            load_aligned<N>(epilogue_.shift + column_));
    }
    epilogue_.encoder.write(epilogue_.out, offset, v, count_);
  }

 private:
  const Epilogue& epilogue_;
  const Run<float, N> multipliers_;
  const int column_, channel_, count_;
};
