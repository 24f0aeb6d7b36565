// What the dense and the depthwise convolutions share: reading a window, and the fused epilogue.
#pragma once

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
  void* out;
  const u8* residual;  // Null, or laid out like `out`.
  const u32* bias;     // With the input's zero point folded in.
  const float* multipliers;
  Decoder residual_decoder;
  Encoder encoder;
  int channels;
};

// Turns the sums of N neighbouring channels into outputs, for one pixel after another.
template <int N>
class Finisher {
 public:
  // `column` counts in the padded order of the packed weights; `count` of the channels exist.
  Finisher(const Epilogue& epilogue, int column, int channel, int count)
      : epilogue_(epilogue),
        bias_(load_aligned<N>(epilogue.bias + column)),
        multipliers_(load_aligned<N>(epilogue.multipliers + column)),
        channel_(channel),
        count_(count) {}

  void operator()(int pixel, const int (&sums)[N]) const {
    const int offset = pixel * epilogue_.channels + channel_;
    Run<float, N> v;
    for (int i = 0; i < N; ++i) {
      // The sum may have wrapped round, but the matrix admits only layers whose total fits.
      const int accumulator = static_cast<int>(sums[i] + bias_.at[i]);
      v.at[i] = static_cast<float>(accumulator) * multipliers_.at[i];
    }
    if (epilogue_.residual) {
      const auto residual = load<N>(epilogue_.residual + offset, count_);
      for (int i = 0; i < N; ++i) v.at[i] = epilogue_.residual_decoder.added_to(v.at[i], residual.at[i]);
    }
    epilogue_.encoder.write(epilogue_.out, offset, v, count_);
  }

 private:
  const Epilogue& epilogue_;
  const Run<u32, N> bias_;
  const Run<float, N> multipliers_;
  const int channel_, count_;
};
