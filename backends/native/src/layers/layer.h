// What dense and depthwise convs share: their constants, and how weights are packed into panels.
#pragma once

#include "micro/dot_kernels.h"
#include "window.h"

namespace quantkit {

constexpr Index size_of(Stored stored) {
  return stored == Stored::kBytes ? 1 : stored == Stored::kWide ? 2 : 4;
}

// A 16-bit input comes as two planes: its low bytes, and its high ones. A depthwise conv may take it whole.
constexpr int kMaxPlanes = 2;

// The shape of a layer, and what happens to its sums.
struct Layer {
  explicit Layer(const Attributes&);

  Index taps() const { return y.kernel * x.kernel; }
  bool has_residual() const { return epilogue.residual != Stored::kNothing; }
  bool scales_rows() const { return !row_bias.empty(); }
  bool has_gate() const { return epilogue.curve.terms > 0; }

  // The operands are the output, the input's first plane, perhaps a residual, and perhaps a second plane or
  // a factor for each pixel.
  Window place(const Operands&, const Attributes&) const;

  const std::uint8_t* input(std::uint8_t* const* data, int plane) const {
    return data[plane ? 2 + has_residual() : 1];
  }
  int zero_point(int plane) const { return plane ? high_zero_point : input_zero_point; }
  // `size` zero points for each plane.
  std::vector<std::uint8_t> padding(Index size) const;

  Destination destination(std::uint8_t* const* data, Index pixel, Index channel) const {
    const Index offset = pixel * out_channels + channel;
    Destination found{data[0] + offset * size_of(epilogue.output),
                      has_residual() ? data[2] + offset * size_of(epilogue.residual) : nullptr, out_channels};
    if (scales_rows()) {
      found.row_factors = reinterpret_cast<const float*>(data[2 + has_residual()]) + pixel;
      found.row_bias = &row_bias[channel];
    }
    return found;
  }

  Slide y, x;
  Index groups, out_channels, group_inputs;
  Index input_size;      // Of an item of a plane.
  int input_zero_point;  // Of the first plane, like the bias that is packed.
  Epilogue epilogue;
  std::vector<float> row_bias;  // Empty unless each pixel has a factor, after which this is added.
  // The bias over 2^16. Empty unless the input has 16 bits in one plane, and the sums can pass int32.
  std::vector<std::int32_t> upper_bias;

  int planes;
  // The rest is for a second plane.
  int high_zero_point = input_zero_point;
  bool sums_fit_int32 = false;
  std::vector<std::int32_t> high_bias;  // To add to its sums, which start from the packed bias too.
};

// The arrays that Python lends for packing. Weights are (out channel, in channel of the group, y, x).
class Weights {
 public:
  Weights(const Layer&, const Attributes&);

  // One output channel's weights less their zero point, in the order (y, x, in channel), or with each
  // tap at its place.
  void centered(Index channel, std::int16_t* row, std::span<const Index> places = {}) const;

  std::span<const std::int32_t> bias;
  std::span<const float> multipliers, gains, shifts;  // The last two only with an activation.

 private:
  Index taps_, inputs_;
  std::uint8_t sign_bit_;
  std::span<const std::uint8_t> values_;
  std::span<const std::int32_t> zero_points_;
};

// Cuts `count` channels, from `first` on, into as few panels as possible.
std::vector<Range> split_channels(Index first, Index count, const DotKernels&);

// Covers `pixels` with `tiles` tiles, whose heights differ by one at most.
struct EvenTiles {
  EvenTiles(Index pixels, Index tiles) : tiles(tiles), height(pixels / tiles), taller(pixels % tiles) {}

  // Calls `run(height, first pixel, tiles)` for each height.
  template <class Run>
  void each(const Run& run) const {
    if (taller > 0) run(height + 1, 0, taller);
    run(height, taller * (height + 1), tiles - taller);
  }

  Index tiles, height, taller;
};

// A Panel and the memory behind it.
class PackedPanel {
 public:
  PackedPanel(const Layer&, Range channels, Index quads, const DotKernels&, WeightStore&);

  // `rows` holds the centered weights of each channel, as quads of `taps` equal parts, and is used up.
  // Only a kernel that reads all of a panel's quads, with `Panel::offsets`, may allow flips.
  void pack(const Layer&, const Weights&, std::span<std::int16_t> rows, Index taps, const DotKernels&,
            bool allow_flips = false);
  // The same for `dot_pairs`, whose weights keep their 16 bits.
  void pack_pairs(const Layer&, const Weights&, std::span<const std::int16_t> rows);

  // A copy of a panel that has no extras, for a dot product whose pairs saturate.
  PackedPanel split(Index taps, WeightStore&) const;

  Panel panel() const;
  std::uint8_t* weights() { return memory_.get() + header_lines_ * width_ * kQuad; }
  // Of what lies outside the store.
  void prefetch_lists() const;
  Index extras() const { return std::ssize(extra_quads_); }
  Index size() const { return (header_lines_ + quads_) * width_ * kQuad; }
  std::uintptr_t end_address() const { return reinterpret_cast<std::uintptr_t>(memory_.get()) + size(); }

  Range channels;
  Index vectors;

 private:
  void pack_constants(const Layer&, const Weights&, Index lane, std::uint32_t bias_change);
  void pack_words(const void* rows);
  void pack_extras(std::span<std::int16_t> rows, Index taps, bool pairs_saturate);

  Index width_, header_lines_, quads_;
  std::shared_ptr<std::uint8_t> memory_;  // The bias, the multipliers, any gains and shifts, the weights.
  std::vector<std::int8_t> extra_weights_;
  std::vector<std::int32_t> extra_quads_, extras_before_tap_, offsets_;
  std::vector<std::uint8_t> flips_;
};

// How one channel's weights lie in a panel.
struct Packing {
  Index depth, taps;              // They are padded to `depth`, in `taps` equal parts.
  std::span<const Index> places;  // Of each tap of the window. Empty if they follow each other.
  void (*arrange)(std::uint8_t* weights, Index steps, int vectors) = nullptr;  // See MatrixKernels.
};

// All panels of a dense or grouped layer.
std::vector<PackedPanel> pack_panels(const Layer&, const Attributes&, const Packing&, const DotKernels&,
                                     WeightStore&);

// Gives null for a layer that dot products would run faster.
KernelFactory make_matrix_conv;

}  // namespace quantkit
