// Nearest and linear resampling of 8-bit images.
#include "resize.cuh"
#include "rounding.cuh"

constexpr int kResizeChannels = 16;

struct ResizeArguments {
  Resampling images;
  Decoder decoder;
  Encoder encoder;
};

extern "C" __global__ void __launch_bounds__(kBlockThreads) resize(ResizeArguments args) {
  resample<kResizeChannels>(args, [&](int pixel, int channel, int count) {
    const auto bytes = load<kResizeChannels>(static_cast<const u8*>(args.images.x) + pixel + channel, count);
    Run<float, kResizeChannels> v;
    for (int i = 0; i < kResizeChannels; ++i) v.at[i] = args.decoder.centered(bytes.at[i]);
    return v;
  });
}
