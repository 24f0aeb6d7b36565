// The named constants of a kernel or a step, so that a new kernel needs no binding code.
#pragma once

#include <cmath>
#include <map>
#include <span>
#include <string>

#include "common.h"

namespace quantkit {

struct Attributes {
  std::map<std::string, double> numbers;
  std::map<std::string, std::span<const std::uint8_t>> arrays;  // Borrowed: copy what must last.

  float real(const std::string& name) const { return static_cast<float>(find(numbers, name)); }

  bool flag(const std::string& name) const { return find(numbers, name) != 0; }

  // The default limit keeps the product of any two attributes inside an Index.
  Index integer(const std::string& name, Index lowest, Index highest = INT32_MAX) const {
    const double value = find(numbers, name);
    if (!(value >= lowest && value <= highest && value == std::floor(value))) {
      throw std::invalid_argument(name + " is out of range");
    }
    return static_cast<Index>(value);
  }

  template <class T>
  std::span<const T> array(const std::string& name, Index count) const {
    const auto bytes = find(arrays, name);
    if (std::ssize(bytes) != checked_product(count, sizeof(T)) ||
        reinterpret_cast<std::uintptr_t>(bytes.data()) % alignof(T) != 0) {
      throw std::invalid_argument(name + " has the wrong size or alignment");
    }
    return {reinterpret_cast<const T*>(bytes.data()), static_cast<std::size_t>(count)};
  }

 private:
  template <class T>
  static T find(const std::map<std::string, T>& values, const std::string& name) {
    const auto found = values.find(name);
    if (found == values.end()) throw std::invalid_argument(name + " is missing");
    return found->second;
  }
};

}  // namespace quantkit
