// Reads and writes 16-bit tensors. An operand's type is known only at run time, so that one kernel serves
// every mixture of widths.
#pragma once

#include "walk.cuh"

constexpr int kWideRun = 8;
using WideCursor = Cursor<kWideRun>;
using Reals = Run<float, kWideRun>;

// Reads any integer type, or float32. `flip` is the top bit of a signed type.
struct WideDecoder {
  int size;
  int flip;
  int zero_point;
  float multiplier;

  int value(int stored) const { return (stored ^ flip) - flip; }

  int value(const void* data, int offset) const {
    return value(size == 1 ? static_cast<const u8*>(data)[offset] : static_cast<const u16*>(data)[offset]);
  }

  // Reads as `load` does.
  template <int N>
  Run<int, N> values(const void* data, int offset, int count, int stride = 1) const {
    const auto widened = [&](const auto* first) {
      const auto stored = load<N>(first + offset, count, stride);
      Run<int, N> v;
      for (int i = 0; i < N; ++i) v.at[i] = value(stored.at[i]);
      return v;
    };
    return size == 1 ? widened(static_cast<const u8*>(data)) : widened(static_cast<const u16*>(data));
  }

  Run<int, kWideRun> values(const WideCursor& cursor, const Operand& x) const {
    return values<kWideRun>(x.data, cursor.offset(x), cursor.count(), x.strides[0]);
  }

  Reals centered(const Run<int, kWideRun>& stored) const {
    Reals v;
    for (int i = 0; i < kWideRun; ++i) v.at[i] = static_cast<float>(stored.at[i] - zero_point);
    return v;
  }

  Reals centered(const WideCursor& cursor, const Operand& x) const {
    return size == 4 ? cursor.read<float>(x) : centered(values(cursor, x));
  }
};

// Writes 16 bits if it is `wide`, and otherwise what `encoder` does.
struct WideEncoder {
  int wide;
  Encoder encoder;

  template <int N>
  void write(void* out, int offset, const Run<float, N>& v, int count, int stride = 1) const {
    if (!wide) return encoder.write(out, offset, v, count, stride);
    Run<u16, N> stored;
    for (int i = 0; i < N; ++i) stored.at[i] = encoder.round<u16>(v.at[i], encoder.zero_point);
    store(static_cast<u16*>(out) + offset, stored, count, stride);
  }
};
