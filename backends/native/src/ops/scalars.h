// Reads the constants of the elementwise and pooling kernels.
#pragma once

#include "kernel.h"

namespace quantkit {

// An input `x` that is rescaled to the output.
inline Scalars read_rescaling(const Attributes& attributes) {
  Scalars scalars{};
  scalars.x_zero_point = static_cast<float>(attributes.integer("x_zero_point", 0, 255));
  scalars.x_multiplier = attributes.real("x_multiplier");
  scalars.zero_point = static_cast<float>(attributes.integer("zero_point", 0, 255));
  scalars.low = attributes.real("low");
  scalars.high = attributes.real("high");
  return scalars;
}

inline Scalars with_bits(Scalars scalars, Index bits) {
  scalars.bits = static_cast<std::int32_t>(bits);
  return scalars;
}

}  // namespace quantkit
