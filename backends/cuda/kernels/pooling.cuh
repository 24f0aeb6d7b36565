// Max and average pooling, of either width. A small window is one thread's work; a large one, as in global
// pooling, is shared by a block. A Reduction says how to read values, combine them and write the result.
#pragma once

#include "geometry.cuh"
#include "ptx.cuh"

struct PoolWindows {
  const void* x;
  void* out;
  Geometry geometry;
  Point kernel;
  Point dilation;
  Point counted_from;  // An average divides by the number of taps in this box.
  Point counted_to;
};

// The taps of a window that fall into a box: where the first one is, and how many there are on each axis.
struct Span {
  Point first;
  Point size;

  Span(const PoolWindows& windows, Point corner, Point from, Point to) {
    clip(corner.z, windows.kernel.z, windows.dilation.z, from.z, to.z, first.z, size.z);
    clip(corner.y, windows.kernel.y, windows.dilation.y, from.y, to.y, first.y, size.y);
    clip(corner.x, windows.kernel.x, windows.dilation.x, from.x, to.x, first.x, size.x);
  }

  static void clip(int start, int kernel, int dilation, int from, int to, int& first, int& size) {
    const int skipped = ceil_div(max(from - start, 0), dilation);
    first = start + skipped * dilation;
    size = min(kernel, ceil_div(to - start, dilation)) - skipped;
  }

  int volume() const { return size.z * size.y * size.x; }
};

struct Maximum {
  static constexpr int kNeutral = -0x7fffffff - 1;

  template <class Total>
  static Total combine(Total a, Total b) {
    return a > b ? a : b;
  }
};

struct Average {
  static constexpr int kNeutral = 0;

  template <class Total>
  static Total combine(Total a, Total b) {
    return a + b;
  }

  template <class Arguments, class Total, int N>
  static void finish(const Arguments& args, const Corner& corner, int taps_read, const Total (&totals)[N],
                     int offset, int count) {
    const PoolWindows& windows = args.windows;
    const int taps = Span(windows, corner.at, windows.counted_from, windows.counted_to).volume();
    const Total pads = static_cast<Total>(taps - taps_read) * args.decoder.zero_point;
    const float share = 1.0f / static_cast<float>(taps);
    Run<float, N> v;
    for (int i = 0; i < N; ++i) {
      const float mean = static_cast<float>(totals[i] + pads) * share;
      v.at[i] = (mean - static_cast<float>(args.decoder.zero_point)) * args.decoder.multiplier;
    }
    args.encoder.write(windows.out, offset, v, count);
  }
};

// The running totals of N neighbouring channels of one output pixel.
template <class Reduction, class Arguments, class Total, int N>
struct Pool {
  const Arguments& args;
  const PoolWindows& windows = args.windows;
  const int pixel, channel;
  const Corner corner = windows.geometry.corner(pixel);
  const Span span{windows, corner.at, {0, 0, 0}, windows.geometry.size};
  Total totals[N];

  Pool(const Arguments& args, int pixel, int channel) : args(args), pixel(pixel), channel(channel) {
    for (Total& total : totals) total = Reduction::kNeutral;
  }

  int channels_left() const { return windows.geometry.channels - channel; }

  void take(int z, int y, int x) {
    const Point p{span.first.z + z * windows.dilation.z, span.first.y + y * windows.dilation.y,
                  span.first.x + x * windows.dilation.x};
    const auto value =
        Reduction::template read<N>(args, windows.geometry.offset(corner.image, p), channel, channels_left());
    for (int i = 0; i < N; ++i) totals[i] = Reduction::template combine<Total>(totals[i], value(i));
  }

  void finish() const {
    Reduction::finish(args, corner, span.volume(), totals, pixel * windows.geometry.channels + channel,
                      channels_left());
  }
};

template <class Reduction, int kChannels, class Arguments>
void pool_by_thread(const Arguments& args) {
  await_previous_kernel();
  const int runs = ceil_div(args.windows.geometry.channels, kChannels), pixel = thread_in_grid() / runs;
  if (pixel >= args.windows.geometry.pixels) return;
  Pool<Reduction, Arguments, int, kChannels> pool(args, pixel, thread_in_grid() % runs * kChannels);
  for (int z = 0; z < pool.span.size.z; ++z) {
    for (int y = 0; y < pool.span.size.y; ++y) {
#pragma unroll 3
      for (int x = 0; x < pool.span.size.x; ++x) pool.take(z, y, x);
    }
  }
  pool.finish();
}

// A block takes 32 channels of one output. Eight threads lie across them, and 32 such rows share the taps.
template <class Reduction, class Arguments>
void pool_by_block(const Arguments& args) {
  await_previous_kernel();
  constexpr int kChannels = 4, kAcross = 8, kRows = kBlockThreads / kAcross;
  __shared__ i64 partial[kRows][kChannels][kAcross];
  const int across = threadIdx.x % kAcross, row = threadIdx.x / kAcross;
  const int runs = ceil_div(args.windows.geometry.channels, kAcross * kChannels);
  Pool<Reduction, Arguments, i64, kChannels> pool(args, blockIdx.x / runs,
                                                  (blockIdx.x % runs * kAcross + across) * kChannels);

  const Point size = pool.span.size;
  const int taps = pool.channels_left() > 0 ? pool.span.volume() : 0;
  for (int tap = row; tap < taps; tap += kRows)
    pool.take(tap / size.x / size.y, tap / size.x % size.y, tap % size.x);

  for (int half = kRows / 2; half > 0; half /= 2) {
    if (row / half == 1) {
      for (int i = 0; i < kChannels; ++i) partial[row][i][across] = pool.totals[i];
    }
    __syncthreads();
    if (row < half) {
      for (int i = 0; i < kChannels; ++i)
        pool.totals[i] = Reduction::combine(pool.totals[i], partial[row + half][i][across]);
    }
  }
  if (row == 0 && taps > 0) pool.finish();
}
