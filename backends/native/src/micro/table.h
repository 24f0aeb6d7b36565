// Instantiates the microkernels of the ops without weights for one instruction set.
#pragma once

#include "micro/elementwise.h"
#include "micro/pool.h"

namespace quantkit {

template <class Isa>
constexpr Microkernels microkernels(const DotKernels& dot) {
  using E = Elementwise<Isa>;
  using P = Pooling<Isa>;
  Microkernels table{.dot = dot};
  table.add = E::template row<E::template add<std::uint8_t>>;
  table.add_to_real = E::template row<E::template add<float>>;
  table.requantize = E::template row<E::requantize>;
  table.quantize = E::template row<E::quantize>;
  table.dequantize = E::template row<E::dequantize>;
  table.compare = E::template row<E::compare>;
  table.copy_bytes = E::template row<E::template copy<std::uint8_t>>;
  table.copy_words = E::template row<E::template copy<std::uint32_t>>;
  table.all_finite = E::all_finite;
  table.weave_three = E::weave_three;
  table.max_pool = P::max;
  table.avg_pool = P::template average<std::uint8_t>;
  table.avg_pool_to_real = P::template average<float>;
  return table;
}

}  // namespace quantkit
