// Depthwise convolution. No sum runs across channels, so dp4a runs across taps: a thread loads four taps of
// its channels, and transposes them into one word for each channel. L1 serves the overlap between windows.
#include "convolution.cuh"
#include "ptx.cuh"

struct DepthwiseArguments {
  Image x;
  const u32* weights;  // [steps][channels], with four taps to a word.
  Epilogue epilogue;
  int steps;
};

constexpr int kThreadPixels = 2;  // They share the loads of taps and weights.

inline Run<u32, 4> transpose_bytes(u32 a, u32 b, u32 c, u32 d) {
  const u32 ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const u32 cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {{__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
           __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)}};
}

template <bool kSigned, int kChannels>
void depthwise(const DepthwiseArguments& args) {
  constexpr int kWords = kChannels / 4;
  const Geometry& geometry = args.x.geometry;
  const int runs = geometry.channels / kChannels;
  const int channel = thread_in_grid() % runs * kChannels;
  const int first_pixel = thread_in_grid() / runs * kThreadPixels;
  if (first_pixel >= geometry.pixels) return;

  Origin origins[kThreadPixels];
  for (int p = 0; p < kThreadPixels; ++p)
    origins[p] = geometry.origin(min(first_pixel + p, geometry.pixels - 1));

  Run<int, kChannels> sums[kThreadPixels];
  for (auto& pixel : sums) pixel = load_aligned<kChannels>(args.epilogue.bias + channel);
#pragma unroll 1
  for (int step = 0; step < args.steps; ++step) {
    const auto weights = load_aligned<kChannels>(args.weights + step * geometry.channels + channel);
#pragma unroll
    for (int p = 0; p < kThreadPixels; ++p) {
      Run<u32, kWords> seen[4];
      for (int i = 0; i < 4; ++i) {
        const Tap tap = args.x.taps[4 * step + i];
        seen[i] = load_aligned<kWords>(reinterpret_cast<const u32*>(args.x.locate(origins[p], tap, channel)));
      }
#pragma unroll
      for (int w = 0; w < kWords; ++w) {
        const auto by_channel = transpose_bytes(seen[0].at[w], seen[1].at[w], seen[2].at[w], seen[3].at[w]);
        for (int i = 0; i < 4; ++i) {
          int& sum = sums[p].at[4 * w + i];
          sum = dp4a<kSigned>(by_channel.at[i], weights.at[4 * w + i], sum);
        }
      }
    }
  }

  const Finisher<kChannels> finisher(args.epilogue, channel, channel, args.epilogue.channels - channel);
#pragma unroll
  for (int p = 0; p < kThreadPixels; ++p) {
    if (first_pixel + p < geometry.pixels) finisher(first_pixel + p, sums[p]);
  }
}

#define DEPTHWISE(type, is_signed, tap_bytes)                      \
  extern "C" __global__ void __launch_bounds__(kBlockThreads)      \
      depthwise_##type##_tap##tap_bytes(DepthwiseArguments args) { \
    depthwise<is_signed, tap_bytes>(args);                         \
  }

DEPTHWISE(uint8, false, 16)
DEPTHWISE(uint8, false, 4)
DEPTHWISE(int8, true, 16)
DEPTHWISE(int8, true, 4)
