// Loads and stores that stop short of a whole register, for instruction sets without byte masks.
#pragma once

#include "micro/vectors.h"

namespace quantkit {

// `Size` is the count in all but the last panel of a layer.
template <class Isa, class Vector, int Size>
QK_INLINE Vector load_first(const std::uint8_t* bytes, int count) {
  if (count == Size) [[likely]] {
    Vector whole{};
    std::memcpy(&whole, bytes, Size);
    return whole;
  }
  Vector part{};
  std::memcpy(&part, bytes, count);
  return part;
}

template <class Isa, int Size, class Vector>
QK_INLINE void store_first(Vector vector, std::uint8_t* bytes, int count) {
  if (count == Size) [[likely]] {
    std::memcpy(bytes, &vector, Size);
  } else {
    const Vector spilled = vector;
    std::memcpy(bytes, &spilled, count);
  }
}

}  // namespace quantkit
