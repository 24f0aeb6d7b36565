// A window sliding over a dense NHWC tensor.
#pragma once

#include <algorithm>

#include "kernel.h"

namespace quantkit {

// What is known of one axis before the input's size is.
struct Slide {
  Index kernel, stride, dilation;

  static Slide read(const Attributes& attributes, const std::string& axis) {
    return {attributes.integer("kernel_" + axis, 1), attributes.integer("stride_" + axis, 1),
            attributes.integer("dilation_" + axis, 1)};
  }

  Index span() const { return (kernel - 1) * dilation + 1; }
};

struct Axis : Slide {
  Index size, out, before;

  // Where the first tap of an output falls. It is negative in the padding.
  Index start(Index output) const { return output * stride - before; }

  // The taps of an output that fall on these positions.
  Range taps_on(Range positions, Index output) const {
    const auto taps_before = [&](Index position) {
      const Index distance = std::max<Index>(position - start(output), 0);
      return std::min(dilation == 1 ? distance : divide_up(distance, dilation), kernel);
    };
    return {taps_before(positions.begin), taps_before(positions.end)};
  }

  // Whether each output reads only the input of its own number.
  bool is_identity() const { return kernel == 1 && stride == 1 && before == 0 && out == size; }

  Range taps(Index output) const { return taps_on({0, size}, output); }

  // The outputs whose taps all fall on the input.
  Range interior() const {
    const Index begin = std::min(divide_up(before, stride), out), room = size + before - span();
    return {begin, room < 0 ? begin : std::clamp(room / stride + 1, begin, out)};
  }
};

struct Window {
  Index images;
  Axis y, x;

  Index output_pixels() const { return images * y.out * x.out; }

  // Takes the sizes from the output and the first input, and checks that both are dense.
  static Window place(Slide y, Slide x, const Operands& operands, const Attributes& attributes,
                      Index in_channels, Index out_channels, Index out_item_size, Index in_item_size = 1) {
    require(operands.size() >= 2 && operands[0].rank() == 4 && operands[1].rank() == 4,
            "a window needs an input and an output of rank 4");
    const auto &out = operands[0].shape, &in = operands[1].shape;
    require(operands[0].is_dense({in[0], out[1], out[2], out_channels}, out_item_size) &&
                operands[1].is_dense({in[0], in[1], in[2], in_channels}, in_item_size),
            "a window needs dense NHWC tensors that match its channels");
    require(std::max({in[1], in[2], out[1], out[2]}) <= INT32_MAX, "an image is too large");
    return {in[0],
            {y, in[1], out[1], attributes.integer("before_y", 0)},
            {x, in[2], out[2], attributes.integer("before_x", 0)}};
  }
};

}  // namespace quantkit
