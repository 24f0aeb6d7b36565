// Reads the constants of the kernels without weights.
#pragma once

#include "kernel.h"

namespace quantkit {

inline Storing read_storing(const Attributes& attributes) {
  return {static_cast<float>(attributes.integer("zero_point", 0, 255)), attributes.real("low"),
          attributes.real("high")};
}

// An input `x` that is rescaled to the output.
inline Scalars read_rescaling(const Attributes& attributes) {
  return {.x_zero_point = static_cast<float>(attributes.integer("x_zero_point", 0, 255)),
          .x_multiplier = attributes.real("x_multiplier"),
          .out = read_storing(attributes)};
}

inline Scalars with_bits(Scalars scalars, Index bits) {
  scalars.bits = static_cast<std::int32_t>(bits);
  return scalars;
}

// Attributes are only borrowed.
template <class T>
std::vector<T> copy_array(const Attributes& attributes, const std::string& name, Index count) {
  const auto values = attributes.array<T>(name, count);
  return {values.begin(), values.end()};
}

constexpr Index output_item_size(bool real_output) { return real_output ? sizeof(float) : 1; }

}  // namespace quantkit
