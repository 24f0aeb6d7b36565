// Instantiates the microkernels of the ops without weights for one instruction set.
#pragma once

#include "micro/activations.h"
#include "micro/elementwise.h"
#include "micro/group_norm.h"
#include "micro/lookup.h"
#include "micro/matmul.h"
#include "micro/mixing.h"
#include "micro/moves.h"
#include "micro/pool.h"
#include "micro/resize.h"
#include "micro/rows.h"

namespace quantkit {

template <class Isa, auto Function, class Out, class... In>
constexpr MapRow* kMap = Elementwise<Isa>::template row<Function, Out, In...>;

template <class Isa, auto Function, class... In>
constexpr BySize<MapRow> kToIntegers = {kMap<Isa, Function, Byte, In...>, kMap<Isa, Function, Wide, In...>};

template <class Isa, auto Function, class... In>
constexpr BySize<MapRow> kToAny = {kMap<Isa, Function, Byte, In...>, kMap<Isa, Function, Wide, In...>,
                                   kMap<Isa, Function, float, In...>};

template <class Isa, class In>
constexpr BySize<PoolRun> kAverage = {Pooling<Isa, In>::template average<Byte>,
                                      Pooling<Isa, In>::template average<Wide>,
                                      Pooling<Isa, In>::template average<float>};

template <class Isa, auto Function>
constexpr MapRow* kUnary = kMap<Isa, Function, float, float>;

template <class Isa, auto Function>
constexpr MapRow* kBinary = kMap<Isa, Function, float, float, float>;

template <class Isa, auto Function>
constexpr MapRow* kTernary = kMap<Isa, Function, float, float, float, float>;

template <class Isa>
constexpr Microkernels microkernels(const DotKernels& dot, const winograd::Kernels& winograd,
                                    const blocks::Kernels& blocks) {
  using A = Activations<Isa>;
  using G = GroupNorm<Isa>;
  using E = Elementwise<Isa>;
  using M = Moves<Isa>;
  using T = Lookup<Isa>;
  using R = Rows<Isa>;
  return {
      .dot = dot,
      .winograd = winograd,
      .blocks = &blocks,
      .add = {kToAny<Isa, E::add, Byte, Byte>, kToAny<Isa, E::add, EitherWidth, EitherWidth>},
      .mul = {kToAny<Isa, E::mul, Byte, Byte>, kToAny<Isa, E::mul, EitherWidth, EitherWidth>},
      .lookup = {{T::bytes, T::template any<Wide, Byte>, T::template any<float, Byte>},
                 {T::template any<Byte, Wide>, T::template any<Wide, Wide>, T::template any<float, Wide>}},
      .requantize = {kToIntegers<Isa, E::requantize, Byte>, kToIntegers<Isa, E::requantize, Wide>},
      .quantize = {kMap<Isa, E::template quantize<Byte>, Byte, float, float, float>,
                   kMap<Isa, E::template quantize<Wide>, Wide, float, float, float>},
      .gate = {kMap<Isa, E::clipped_gate, Byte, float, float, float>,
               kMap<Isa, E::clipped_gate, Wide, float, float, float>,
               kMap<Isa, E::gate, float, float, float, float>},
      .blend = kToAny<Isa, E::blend, float, float>,
      .flip = {E::template flip<Byte>, E::template flip<Wide>},
      .dequantize = {kMap<Isa, E::dequantize, float, Byte, float, float>,
                     kMap<Isa, E::dequantize, float, Wide, float, float>},
      .compare = {kMap<Isa, E::compare, Byte, Byte, float, float, float>,
                  kMap<Isa, E::compare, Byte, Wide, float, float, float>},
      .quantize_product = kMap<Isa, E::quantize_product, Byte, float, float>,
      .arithmetic = {kBinary<Isa, E::sum>, kBinary<Isa, E::difference>, kBinary<Isa, E::product>,
                     kBinary<Isa, E::quotient>, kBinary<Isa, E::minimum>, kBinary<Isa, E::maximum>,
                     kUnary<Isa, E::absolute>, kUnary<Isa, E::rint>, kUnary<Isa, E::sqrt>},
      .all_finite = E::all_finite,
      .move = {M::template move<Byte>, M::template move<Wide>, M::template move<std::uint32_t>},
      .split_bytes = M::split_bytes,
      .max_pool = {Pooling<Isa, Byte>::max, Pooling<Isa, Wide>::max},
      .avg_pool = {kAverage<Isa, Byte>, kAverage<Isa, Wide>},
      .pick_pixels = Resizing<Isa>::pick,
      .stretch_pixels = {Resizing<Isa>::template stretch<Byte>, Resizing<Isa>::template stretch<Wide>},
      .softmax = {R::template softmax<Byte>, R::template softmax<Wide>, R::template softmax<float>},
      .layer_norm = R::template norm<true>,
      .rms_norm = R::template norm<false>,
      .row_minimum = R::template extreme<false>,
      .row_maximum = R::template extreme<true>,
      .row_magnitude = R::magnitudes,
      .quantize_rows = R::quantize,
      .activation = {kTernary<Isa, A::sigmoid>, kTernary<Isa, A::silu>, kTernary<Isa, A::tanh>,
                     kTernary<Isa, A::hard_sigmoid>, kTernary<Isa, A::leaky_relu>, kTernary<Isa, A::elu>,
                     kTernary<Isa, A::softplus>, kTernary<Isa, A::mish>},
      .moments = G::moments,
      .normalize = {kMap<Isa, G::template normalize<true>, Byte, float, float, float, float>,
                    kMap<Isa, G::template normalize<false>, float, float, float, float, float>},
      .byte_product = Product<Isa, Byte>::run,
      .float_product = Product<Isa, float>::run,
      .join_products = Product<Isa, float>::join,
      .mix = Mixing<Isa>::run,
  };
}

}  // namespace quantkit
