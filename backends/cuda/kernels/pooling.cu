// Max and average pooling of 8-bit tensors.
#include "pooling.cuh"
#include "rounding.cuh"

struct PoolArguments {
  PoolWindows windows;
  Decoder decoder;
  Encoder encoder;
};

template <int N>
Words<u8, N> read_words(const PoolArguments& args, int pixel, int channel, int count) {
  return bit_cast<Words<u8, N>>(load<N>(static_cast<const u8*>(args.windows.x) + pixel + channel, count));
}

// A byte is compared as the top of an int, where those below it cannot matter. That spares taking words
// apart.
struct ByteMaximum : Maximum {
  template <int N>
  static auto read(const PoolArguments& args, int pixel, int channel, int count) {
    return [&args, words = read_words<N>(args, pixel, channel, count)](int i) {
      return static_cast<int>((words.at[i / 4] ^ repeated(args.decoder.flip ^ 0x80)) << 8 * (3 - i % 4));
    };
  }

  template <class Total, int N>
  static void finish(const PoolArguments& args, const Corner&, int, const Total (&totals)[N], int offset,
                     int count) {
    Run<u8, N> bytes;
    for (int i = 0; i < N; ++i) bytes.at[i] = static_cast<u8>(totals[i] >> 24) ^ args.decoder.flip ^ 0x80;
    store(static_cast<u8*>(args.windows.out) + offset, bytes, count);
  }
};

struct ByteAverage : Average {
  template <int N>
  static auto read(const PoolArguments& args, int pixel, int channel, int count) {
    return [&args, words = read_words<N>(args, pixel, channel, count)](int i) {
      return args.decoder.value(words.at[i / 4] >> 8 * (i % 4));
    };
  }
};

extern "C" __global__ void max_pool_by_thread(PoolArguments args) { pool_by_thread<ByteMaximum, 16>(args); }
extern "C" __global__ void max_pool_by_block(PoolArguments args) { pool_by_block<ByteMaximum>(args); }
extern "C" __global__ void avg_pool_by_thread(PoolArguments args) { pool_by_thread<ByteAverage, 16>(args); }
extern "C" __global__ void avg_pool_by_block(PoolArguments args) { pool_by_block<ByteAverage>(args); }
