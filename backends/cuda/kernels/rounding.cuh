// From stored bytes to float32 and back, by the rule of docs/numerics.md. The sources are compiled with
// --fmad=false, so a multiply and an add are fused only where fmaf says so.
#pragma once

#include "runs.cuh"

// Adding 1.5 * 2^23 rounds half to even into the low bits, and spares the slow conversion unit.
constexpr float kRounder = 0x1.8p23f;

// Unlike fminf and fmaxf, these keep a NaN.
inline float lesser(float a, float b) { return a < b || a != a ? a : b; }
inline float greater(float a, float b) { return a > b || a != a ? a : b; }

// Reads either 8-bit type: flipping the top bit of an int8 gives a uint8 that is 128 larger.
struct Decoder {
  int flip;
  int zero_point;
  float multiplier;

  int value(u8 stored) const { return (stored ^ flip) - flip; }
  float centered(u8 stored) const { return static_cast<float>(value(stored) - zero_point); }
  float rescaled(u8 stored) const { return centered(stored) * multiplier; }
  float rescaled(u16 stored) const {
    return static_cast<float>((stored ^ flip) - flip - zero_point) * multiplier;
  }
  float added_to(float v, u8 stored) const { return fmaf(centered(stored), multiplier, v); }

  // A byte in the lowest bits of kRounder is that much larger a float, which again spares the conversion.
  template <int N>
  Run<float, N> centered(const Run<u8, N>& stored) const {
    const auto words = bit_cast<Words<u8, N>>(stored);
    const float zero = kRounder + static_cast<float>(zero_point + flip);
    Run<float, N> v;
    for (int i = 0; i < N; ++i) {
      const u32 bits =
          __byte_perm(words.at[i / 4] ^ repeated(flip), __float_as_int(kRounder), 0x7650 + i % 4);
      v.at[i] = __int_as_float(bits) - zero;
    }
    return v;
  }
};

// Writes uint8, int8 or float32. `low` and `high` bound the stored value.
struct Encoder {
  enum { kBytes, kClippedFloats, kFloats };

  int storage;
  int zero_point;
  float low;
  float high;

  // The bits of kRounder plus the rounded value. The bounds are whole numbers, so clamping may come before
  // rounding. fmaxf turns NaN into `low`.
  u32 rounded_bits(float v, int zero) const {
    return __float_as_int(fminf(fmaxf(v, low - zero), high - zero) + kRounder);
  }

  template <class Stored = u8>
  Stored round(float v, int zero) const {
    return static_cast<Stored>(rounded_bits(v, zero) + zero);
  }

  // Four bytes are summed into a word. As uint8 none is negative, so none borrows from the next.
  template <int N>
  Run<u8, N> round(const Run<float, N>& v) const {
    const int flip = low < 0 ? 0x80 : 0;
    Words<u8, N> words;
    for (int w = 0; w < N / 4; ++w) {
      u32 word = static_cast<u32>(zero_point + flip - __float_as_int(kRounder)) * 0x01010101u;
      for (int i = 0; i < 4; ++i) word += rounded_bits(v.at[4 * w + i], zero_point) << 8 * i;
      words.at[w] = word ^ repeated(flip);
    }
    return bit_cast<Run<u8, N>>(words);
  }

  float clip(float v) const { return storage == kFloats ? v : fminf(fmaxf(v, low), high); }

  template <int N>
  Run<float, N> clip(Run<float, N> v) const {
    for (float& value : v.at) value = clip(value);
    return v;
  }

  void write(void* out, int offset, float v) const {
    if (storage == kBytes) {
      static_cast<u8*>(out)[offset] = round(v, zero_point);
    } else {
      static_cast<float*>(out)[offset] = clip(v);
    }
  }

  template <int N>
  void write(void* out, int offset, const Run<float, N>& v, int count, int stride = 1) const {
    if (storage == kBytes) {
      store(static_cast<u8*>(out) + offset, round(v), count, stride);
    } else {
      store(static_cast<float*>(out) + offset, clip(v), count, stride);
    }
  }
};
