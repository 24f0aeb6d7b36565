// The exponential of softmax and of the activations, by the rule of docs/numerics.md. All take x up to 0.
#pragma once

#include "rounding.cuh"

constexpr float kExpFloor = -80;

// exp(x) is (series * r + 1) * two_to_the_n().
struct ReducedExp {
  float shifted, r, series;

  explicit ReducedExp(float x) : shifted(x * 1.44269504f + kRounder) {
    const float n = shifted - kRounder;
    r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, x));
    series = fmaf(1.0f / 720, r, 1.0f / 120);
    series = fmaf(series, r, 1.0f / 24);
    series = fmaf(series, r, 1.0f / 6);
    series = fmaf(series, r, 0.5f);
    series = fmaf(series, r, 1.0f);
  }

  float two_to_the_n() const {
    return __int_as_float((static_cast<u32>(__float_as_int(shifted)) + 127) << 23);
  }
};

inline float polynomial_exp(float x) {
  const ReducedExp e(x);
  const float power = fmaf(e.series, e.r, 1.0f), scale = e.two_to_the_n();
  return x < kExpFloor ? 0.0f : power * scale;
}

inline float polynomial_expm1(float x) {
  const ReducedExp e(x);
  return x < kExpFloor ? -1.0f : fmaf(e.series * e.r, e.two_to_the_n(), e.two_to_the_n() - 1);
}
