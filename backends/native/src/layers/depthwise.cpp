// Depthwise conv.
//
// Four input rows are interleaved into a band, in which each channel of each pixel is one quad. Two
// neighbouring output rows read the same bands, each with weights that are zero for the rows it does not see.
#include <cstring>

#include "layers/layer.h"

namespace quantkit {
namespace {

constexpr int kPhases = 2;
constexpr Index kBandBytes = 10 << 10;  // Wider images are cut into strips, so that the bands stay in L1.
constexpr Index kItemWork = 1 << 17;    // In multiplications.

class Depthwise final : public Kernel {
 public:
  // What the upper or the lower output row of a pair needs.
  struct Phase {
    std::vector<Index> bands;  // Counted in fours from the first input row of the pair.
    std::vector<PackedPanel> panels;
  };

  Depthwise(const DotKernels& dot, const Attributes& attributes, WeightStore& store)
      : dot(dot), layer(attributes) {
    require(layer.group_inputs == 1 && layer.groups == layer.out_channels, "the conv is not depthwise");
    const Weights weights(layer, attributes);
    for (const Range channels : split_channels(0, layer.out_channels, dot)) {
      for (int phase = 0; phase < kPhases; ++phase) pack(weights, channels, phase, store);
    }
  }

  std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const override;

  const DotKernels& dot;
  const Layer layer;
  Phase phases[kPhases];

 private:
  void pack(const Weights& weights, Range channels, int phase, WeightStore& store) {
    const auto row_of = [&](Index tap) { return phase * layer.y.stride + tap * layer.y.dilation; };
    std::vector<Index>& bands = phases[phase].bands;
    std::vector<Index> band_of_tap;
    bands.clear();
    for (Index tap = 0; tap < layer.y.kernel; ++tap) {
      if (bands.empty() || bands.back() != row_of(tap) / kQuad) bands.push_back(row_of(tap) / kQuad);
      band_of_tap.push_back(std::ssize(bands) - 1);
    }

    const Index width = layer.x.kernel, quads = std::ssize(bands) * width;
    std::vector<std::int16_t> filter(layer.taps()), rows(channels.size() * quads * kQuad);
    for (Index lane = 0; lane < channels.size(); ++lane) {
      weights.centered(channels.begin + lane, filter.data());
      for (Index y = 0; y < layer.y.kernel; ++y) {
        for (Index x = 0; x < width; ++x) {
          rows[(lane * quads + band_of_tap[y] * width + x) * kQuad + row_of(y) % kQuad] =
              filter[y * width + x];
        }
      }
    }
    phases[phase].panels.emplace_back(layer, weights, channels, rows, 1, quads, dot, store);
  }
};

class DepthwiseStep final : public Step {
 public:
  DepthwiseStep(const Depthwise& kernel, const Window& window, int threads)
      : kernel_(kernel), window_(window) {
    const DotKernels& dot = kernel.dot;
    const Axis &y = window.y, &x = window.x;
    const Index panels = std::ssize(kernel.phases[0].panels);
    const Index pixel_size = kernel.phases[0].panels[0].vectors * dot.lanes * kQuad;

    const Index tiles = std::max<Index>(1, kBandBytes / (pixel_size * x.stride * dot.rows));
    strip_width_ = round_up(divide_up(x.out, divide_up(x.out, tiles * dot.rows)), dot.rows);
    const Index input_width = (std::min(strip_width_, x.out) - 1) * x.stride + x.span();
    band_size_ = checked_product(input_width, pixel_size);
    // Bands start on even rows, so this many slots keep apart all that one pair of output rows reads.
    slots_ = 2 * (kernel.phases[kPhases - 1].bands.back() + 1);
    const Index most_quads = (y.kernel + 1) * x.kernel;
    sources_at_ = checked_product(slots_, band_size_);
    tags_at_ = checked_sum(sources_at_, most_quads * sizeof(void*));
    scratch_size = checked_sum(tags_at_, slots_ * sizeof(Index));
    padding_.assign(std::min(input_width, x.size) * kernel.layer.out_channels, kernel.layer.input_zero_point);

    // Threads split the rows, as they do in the layers before and after, unless the image is small.
    const Index work = window.output_pixels() * kernel.layer.out_channels * kernel.layer.taps();
    const Index worthwhile = std::max<Index>(1, work / kItemWork / window.images);
    row_sets_ =
        std::clamp<Index>(y.out / 14, 1, std::min<Index>(worthwhile, round_up(y.out / 28 + 1, threads)));
    panel_sets_ = std::clamp<Index>(worthwhile / row_sets_, 1, panels);
    items = window.images * row_sets_ * panel_sets_;
  }

  void run(Index item, std::uint8_t* const* data, std::uint8_t* scratch) const override {
    const Range panels = share(std::ssize(kernel_.phases[0].panels), panel_sets_, item % panel_sets_);
    const Range pairs = share(divide_up(window_.y.out, kPhases), row_sets_, item / panel_sets_ % row_sets_);
    const Range rows{pairs.begin * kPhases, std::min(pairs.end * kPhases, window_.y.out)};
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      for (Index column = 0; column < window_.x.out; column += strip_width_) {
        const Range columns{column, std::min(column + strip_width_, window_.x.out)};
        run_strip(item / panel_sets_ / row_sets_, panel, rows, columns, data, scratch);
      }
    }
  }

 private:
  void run_strip(Index image, Index panel, Range rows, Range columns, std::uint8_t* const* data,
                 std::uint8_t* scratch) const {
    const DotKernels& dot = kernel_.dot;
    const Layer& layer = kernel_.layer;
    const Axis &y = window_.y, &x = window_.x;
    const PackedPanel& first = kernel_.phases[0].panels[panel];
    const Index pixel_size = first.vectors * dot.lanes * kQuad;
    const std::uint8_t* input = data[1] + image * y.size * x.size * layer.out_channels + first.channels.begin;
    const Range seen{x.start(columns.begin), x.start(columns.end - 1) + x.span()};

    auto* sources = reinterpret_cast<const std::uint8_t**>(scratch + sources_at_);
    auto* tags = reinterpret_cast<Index*>(scratch + tags_at_);  // The row at which each slot's band starts.
    std::fill_n(tags, slots_, -1);

    const Index tiles = divide_up(columns.size(), dot.rows);

    DepthwiseTask task;
    task.epilogue = layer.epilogue;
    task.sources = sources;
    task.source_step = x.stride * pixel_size;
    for (Index row = rows.begin; row < rows.end; ++row) {
      const Depthwise::Phase& phase = kernel_.phases[row % kPhases];
      task.quads = 0;
      for (const Index index : phase.bands) {
        const Index top = (row - row % kPhases) * y.stride + index * kQuad, slot = top / 2 % slots_;
        std::uint8_t* band = scratch + slot * band_size_;
        if (tags[slot] != top) fill_band(input, first, top - y.before, seen, tags[slot] < 0, band);
        tags[slot] = top;
        for (Index tap = 0; tap < x.kernel; ++tap)
          sources[task.quads++] = band + tap * x.dilation * pixel_size;
      }
      const PackedPanel& packed = phase.panels[panel];
      task.panel = packed.panel();
      task.destination =
          layer.destination(data, (image * y.out + row) * x.out + columns.begin, packed.channels.begin);
      in_even_tiles(columns.size(), tiles, [&](Index height, Index pixel, Index count) {
        dot.depthwise[height - 1][packed.vectors - 1](task, pixel, count);
      });
    }
  }

  // The margins are alike in every band of a strip, so a slot needs them only when it is first used.
  void fill_band(const std::uint8_t* input, const PackedPanel& packed, Index top, Range columns, bool margins,
                 std::uint8_t* band) const {
    const DotKernels& dot = kernel_.dot;
    const Index channels = kernel_.layer.out_channels, pixel_size = packed.vectors * dot.lanes * kQuad;
    const Index begin = std::clamp<Index>(0, columns.begin, columns.end);
    const Index end = std::clamp(window_.x.size, begin, columns.end);
    if (margins) {
      const int zero_point = kernel_.layer.input_zero_point - dot.input_offset;
      std::memset(band, zero_point, (begin - columns.begin) * pixel_size);
      std::memset(band + (end - columns.begin) * pixel_size, zero_point, (columns.end - end) * pixel_size);
    }
    if (begin == end) return;
    const std::uint8_t* rows[kQuad];
    for (Index row = top; row < top + kQuad; ++row) {
      const bool inside = Range{0, window_.y.size}.contains(row);
      rows[row - top] = inside ? input + (row * window_.x.size + begin) * channels : padding_.data();
    }
    dot.interleave[packed.vectors - 1](rows, channels, static_cast<int>(packed.channels.size()), end - begin,
                                       band + (begin - columns.begin) * pixel_size);
  }

  const Depthwise& kernel_;
  const Window window_;
  Index strip_width_, row_sets_, panel_sets_;
  Index band_size_, slots_, sources_at_, tags_at_;  // The layout of the scratch memory.
  std::vector<std::uint8_t> padding_;
};

std::unique_ptr<Step> Depthwise::bind(const Operands& operands, const Attributes& attributes,
                                      int threads) const {
  return std::make_unique<DepthwiseStep>(*this, layer.place(operands, attributes), threads);
}

std::unique_ptr<Kernel> make_depthwise(const Microkernels& micro, const Attributes& attributes,
                                       WeightStore& store) {
  return std::make_unique<Depthwise>(micro.dot, attributes, store);
}

const Registration kRegistration("depthwise", make_depthwise);

}  // namespace
}  // namespace quantkit
