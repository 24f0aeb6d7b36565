// Sums over a row, in the order of docs/numerics.md: sixteen running totals, which are then halved.
#pragma once

constexpr int kRowLanes = 16;

// Combines value(0) to value(length - 1). The whole warp calls it, and each half may have a row of its own.
// Every lane gets its half's result.
template <class Combine, class Value>
float fold_row(int lane, const int& length, float neutral, Combine combine, Value value) {
  float total = neutral;
#pragma unroll 16
  for (int i = lane % kRowLanes; i < length; i += kRowLanes) total = combine(total, value(i));
  for (int half = kRowLanes / 2; half > 0; half /= 2)
    total = combine(total, __shfl_xor_sync(~0u, total, half));
  return total;
}
