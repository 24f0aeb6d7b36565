// AVX2 with FMA: Haswell, Zen and later.
#pragma once

#include "isa/ymm.h"
#include "micro/vectors.h"

namespace quantkit::avx2 {

struct Isa : Ymm<Isa> {
  static constexpr bool kPairsSaturate = true;  // So packing splits any pair of weights that could.

  // One statement, or the compiler starts all the multiplications first and spills the accumulators.
  QK_INLINE static void dot(Ints& sums, Ints input, Ints weights) {
    static constexpr Ints kOnes = Ints{} + 0x00010001;
    Ints result = sums, products;
    asm("vpmaddubsw %3, %2, %1\n\t"
        "vpmaddwd %4, %1, %1\n\t"
        "vpaddd %1, %0, %0"
        : "+x"(result), "=&x"(products)
        : "x"(input), "x"(weights), "m"(kOnes));
    sums = result;
  }
};

}  // namespace quantkit::avx2
