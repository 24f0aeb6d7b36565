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
  float added_to(float v, u8 stored) const { return fmaf(centered(stored), multiplier, v); }
};

// Writes uint8, int8 or float32. `low` and `high` bound the stored value.
struct Encoder {
  enum { kBytes, kClippedFloats, kFloats };

  int storage;
  int zero_point;
  float low;
  float high;

  // The bounds are whole numbers, so clamping may come before rounding. fmaxf turns NaN into `low`.
  u8 round(float v, int zero) const {
    const float clamped = fminf(fmaxf(v, low - zero), high - zero);
    return static_cast<u8>(__float_as_int(clamped + kRounder) + zero);
  }

  float clip(float v) const { return storage == kFloats ? v : fminf(fmaxf(v, low), high); }

  void write(void* out, int offset, float v) const {
    if (storage == kBytes) {
      static_cast<u8*>(out)[offset] = round(v, zero_point);
    } else {
      static_cast<float*>(out)[offset] = clip(v);
    }
  }

  template <int N>
  void write(void* out, int offset, Run<float, N> v, int count, int stride = 1) const {
    if (storage != kBytes) {
      for (float& value : v.at) value = clip(value);
      store(static_cast<float*>(out) + offset, v, count, stride);
    } else {
      Run<u8, N> bytes;
      for (int i = 0; i < N; ++i) bytes.at[i] = round(v.at[i], zero_point);
      store(static_cast<u8*>(out) + offset, bytes, count, stride);
    }
  }
};
