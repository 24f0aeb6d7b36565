// From stored bytes to float32 and back, by the rule of docs/numerics.md. The sources are compiled with
// --fmad=false, so a multiply and an add are fused only where fmaf says so.
#pragma once

#include "runs.cuh"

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
  int is_float;
  int zero_point;
  float low;
  float high;

  // The bounds are whole numbers, so clamping may come before rounding. fmaxf turns NaN into `low`.
  u8 round(float v, int zero) const {
    const float clamped = fminf(fmaxf(v, low - zero), high - zero);
    // Adding 1.5 * 2^23 rounds half to even into the low bits, and spares the slow conversion unit.
    return static_cast<u8>(__float_as_int(clamped + 0x1.8p23f) + zero);
  }

  template <int N>
  void write(void* out, int offset, Run<float, N> v, int count, int stride = 1) const {
    if (is_float) {
      for (float& value : v.at) value = fminf(fmaxf(value, low), high);
      store(static_cast<float*>(out) + offset, v, count, stride);
    } else {
      Run<u8, N> bytes;
      for (int i = 0; i < N; ++i) bytes.at[i] = round(v.at[i], zero_point);
      store(static_cast<u8*>(out) + offset, bytes, count, stride);
    }
  }
};
