// Dense and grouped conv, and fc, which is a conv of one tap.
#pragma once

#include "layers/layer.h"

namespace quantkit {

class Conv final : public Kernel {
 public:
  Conv(const DotKernels& dot, const Attributes& attributes, WeightStore& store)
      : dot(dot),
        layer(attributes),
        gathers(layer.group_inputs % kQuad != 0),
        depth(round_up(layer.taps() * layer.group_inputs, kQuad)),
        taps(gathers ? 1 : layer.taps()),
        padding(layer.padding(layer.x.kernel * layer.group_inputs)),
        panels(pack_panels(layer, attributes, {depth, taps}, dot, store)) {}

  std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const override;

  Index quads_per_tap() const { return depth / taps / kQuad; }

  const DotKernels& dot;
  const Layer layer;
  // Channels that do not fill whole quads, like the three of a photo, are first gathered window by window.
  const bool gathers;
  const Index depth, taps;
  std::vector<std::uint8_t> padding;
  std::vector<PackedPanel> panels;
};

}  // namespace quantkit
