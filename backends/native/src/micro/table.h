// Instantiates the microkernels of the ops without weights for one instruction set.
#pragma once

#include "micro/elementwise.h"
#include "micro/lookup.h"
#include "micro/matmul.h"
#include "micro/moves.h"
#include "micro/pool.h"
#include "micro/resize.h"
#include "micro/rows.h"

namespace quantkit {

template <class Isa, auto Function>
constexpr MapRow* kMap = Elementwise<Isa>::template row<Function>;

template <class Isa>
constexpr Microkernels microkernels(const DotKernels& dot) {
  using E = Elementwise<Isa>;
  using P = Pooling<Isa>;
  using R = Rows<Isa>;
  return {
      .dot = dot,
      .add = {kMap<Isa, E::template add<Byte>>, kMap<Isa, E::template add<float>>},
      .mul = {kMap<Isa, E::template mul<Byte>>, kMap<Isa, E::template mul<float>>},
      .lookup = {Lookup<Isa>::bytes, kMap<Isa, E::lookup>},
      .gate = {kMap<Isa, E::template gate<Byte>>, kMap<Isa, E::template gate<float>>},
      .blend = {kMap<Isa, E::template blend<Byte>>, kMap<Isa, E::template blend<float>>},
      .requantize = kMap<Isa, E::requantize>,
      .quantize = kMap<Isa, E::quantize>,
      .dequantize = kMap<Isa, E::dequantize>,
      .compare = kMap<Isa, E::compare>,
      .flip = kMap<Isa, E::flip>,
      .fill = kMap<Isa, E::fill>,
      .arithmetic = {kMap<Isa, E::sum>, kMap<Isa, E::difference>, kMap<Isa, E::product>,
                     kMap<Isa, E::quotient>, kMap<Isa, E::minimum>, kMap<Isa, E::maximum>,
                     kMap<Isa, E::absolute>, kMap<Isa, E::rint>, kMap<Isa, E::sqrt>},
      .all_finite = E::all_finite,
      .move_bytes = Moves<Isa>::template move<Byte>,
      .move_words = Moves<Isa>::template move<std::uint32_t>,
      .max_pool = P::max,
      .avg_pool = {P::template average<Byte>, P::template average<float>},
      .pick_pixels = Resizing<Isa>::pick,
      .stretch_pixels = Resizing<Isa>::stretch,
      .softmax = {R::template softmax<Byte>, R::template softmax<float>},
      .layer_norm = R::layer_norm,
      .row_minimum = R::template extreme<false>,
      .row_maximum = R::template extreme<true>,
      .byte_product = Product<Isa, Byte>::run,
      .float_product = Product<Isa, float>::run,
  };
}

}  // namespace quantkit
