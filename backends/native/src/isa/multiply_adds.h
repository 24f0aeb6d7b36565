// The dot products of x86 without VNNI, for registers of any width.
//
// Each is one statement, or the compiler starts all the multiplications first and spills the accumulators.
#pragma once

#include "micro/vectors.h"

namespace quantkit {

template <class Isa>
struct MultiplyAdds {
  static constexpr bool kPairsSaturate = true;  // layers/flips.h says what is done about it.

  template <class Ints>
  QK_INLINE static void dot(Ints& sums, Ints input, Ints weights) {
    Ints result = sums, products;
    asm("vpmaddubsw %3, %2, %1\n\t"
        "vpmaddwd %4, %1, %1\n\t"
        "vpaddd %1, %0, %0"
        : "+v"(result), "=&v"(products)
        : "v"(input), "v"(weights), "v"(Ints{} + 0x00010001));
    sums = result;
  }

  // Half of `dot`: the sums stay in 16 bits, and the caller knows that they fit.
  template <class Ints>
  QK_INLINE static void add_pairs(Ints& sums, Ints input, Ints weights) {
    Ints result = sums, products;
    asm("vpmaddubsw %3, %2, %1\n\t"
        "vpaddw %1, %0, %0"
        : "+v"(result), "=&v"(products)
        : "v"(input), "v"(weights));
    sums = result;
  }

  template <class Ints>
  QK_INLINE static void dot_pairs(Ints& sums, Ints input, Ints weights) {
    Ints result = sums, products;
    asm("vpmaddwd %3, %2, %1\n\t"
        "vpaddd %1, %0, %0"
        : "+v"(result), "=&v"(products)
        : "v"(input), "v"(weights));
    sums = result;
  }
};

}  // namespace quantkit
