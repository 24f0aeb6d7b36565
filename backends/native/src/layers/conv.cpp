// Dense and grouped conv, and fc, which is a conv of one tap.
#include <cstring>

#include "layers/layer.h"
#include "layers/tiling.h"

namespace quantkit {
namespace {

// Weights up to this size stay in the L2 cache while the pixels pass by. Larger ones are read only once
// for each `kResidentInput` bytes of input, which stay there in their place.
constexpr Index kResidentWeights = 160 << 10;
constexpr Index kResidentInput = 320 << 10;
// An item of this many multiplications takes a few microseconds, which hides the cost of handing it out.
constexpr Index kItemWork = 1 << 20;
constexpr Index kGatheredBytes = 16 << 10;

class Conv final : public Kernel {
 public:
  Conv(const DotKernels& dot, const Attributes& attributes, WeightStore& store)
      : dot(dot),
        layer(attributes),
        gathers(layer.group_inputs % kQuad != 0),
        depth(round_up(layer.taps() * layer.group_inputs, kQuad)),
        taps(gathers ? 1 : layer.taps()) {
    const Weights weights(layer, attributes);
    padding.assign(layer.x.kernel * layer.group_inputs, layer.input_zero_point);
    const Index group_outputs = layer.out_channels / layer.groups;
    std::vector<std::int16_t> rows(std::min<Index>(group_outputs, dot.vectors * dot.lanes) * depth);
    for (Index group = 0; group < layer.groups; ++group) {
      for (const Range channels : split_channels(group * group_outputs, group_outputs, dot)) {
        for (Index lane = 0; lane < channels.size(); ++lane) {
          weights.centered(channels.begin + lane, &rows[lane * depth]);
        }
        panels.emplace_back(layer, weights, channels, rows, taps, quads_per_tap(), dot, store);
      }
    }
  }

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

class ConvStep final : public Step {
 public:
  ConvStep(const Conv& conv, const Window& window, int threads)
      : conv_(conv),
        window_(window),
        tiling_(conv.gathers
                    ? Tiling::pointwise(window.output_pixels(), conv.dot.rows)
                    : Tiling(window, {.rows = conv.dot.rows,
                                      .skip_padding = conv.layer.input_zero_point == conv.dot.input_offset,
                                      .join_taps = conv.layer.groups == 1})) {
    divide_work(threads);
  }

  void run(Index item, std::uint8_t* const* data, std::uint8_t* scratch) const override {
    const Layer& layer = conv_.layer;
    const Chunk& chunk = chunks_[item / panel_sets_];
    const auto tiles = std::span(tiling_.tiles).subspan(chunk.tiles.begin, chunk.tiles.size());
    const Range panels = share(std::ssize(conv_.panels), panel_sets_, item % panel_sets_);
    const Index panels_per_group = std::ssize(conv_.panels) / layer.groups;

    ConvTask task;
    task.epilogue = layer.epilogue;
    task.first_pixel = conv_.gathers ? tiles.front().pixels[0] : 0;
    task.bytes_per_pixel = conv_.gathers ? conv_.depth : layer.groups * layer.group_inputs;
    task.quads_per_tap = conv_.quads_per_tap();
    task.spans = tiling_.spans.data();
    task.padding = conv_.padding.data();
    for (Index index = panels.begin; index < panels.end; ++index) {
      if (index == panels.begin || index % panels_per_group == 0) {
        task.input = data[1] + index / panels_per_group * layer.group_inputs;
        if (conv_.gathers) {
          gather(task.input, {task.first_pixel, tiles.back().pixels[0] + tiles.back().rows}, scratch);
          task.input = scratch;
        }
      }
      const PackedPanel& packed = conv_.panels[index];
      task.panel = packed.panel();
      task.destination = layer.destination(data, 0, packed.channels.begin);
      // Fetch the next panel at an even pace, so that it has just arrived when this one is done.
      task.prefetch = packed.end_address();
      task.prefetch_step = std::min(kCacheLine, divide_up(packed.size(), chunk.quads));
      for (const Tile& tile : tiles) conv_.dot.conv[tile.rows - 1][packed.vectors - 1](task, tile);
    }
  }

 private:
  // An item is one chunk of tiles against one set of panels.
  struct Chunk {
    Range tiles;
    Index quads;  // How often the innermost loop turns for each panel.
  };

  void divide_work(int threads) {
    const Index tiles = std::ssize(tiling_.tiles), panels = std::ssize(conv_.panels);
    const Index weights = conv_.depth * conv_.layer.out_channels, rows = conv_.dot.rows;
    const Index worthwhile = std::max<Index>(1, window_.output_pixels() * weights / kItemWork);
    Index chunks;
    if (conv_.gathers) {
      const Index tiles_per_chunk = std::max<Index>(1, kGatheredBytes / (rows * conv_.depth));
      chunks = divide_up(tiles, tiles_per_chunk);
      scratch_size = std::min(tiles, tiles_per_chunk) * rows * conv_.depth;
      panel_sets_ = std::min(panels, divide_up(std::min<Index>(threads, worthwhile), chunks));
    } else if (weights <= kResidentWeights && tiles >= 16 * threads) {
      chunks = std::min(worthwhile, tiles / 8);
      panel_sets_ = 1;
    } else {
      const Index input = window_.images * window_.y.size * window_.x.size * conv_.layer.group_inputs;
      panel_sets_ = std::min(panels, worthwhile);
      chunks = divide_up(input, kResidentInput);
      while (chunks * panel_sets_ < std::min<Index>(worthwhile, 2 * threads - 1)) ++chunks;
      chunks = std::min(chunks, tiles);
    }
    items = chunks * panel_sets_;
    for (Index index = 0; index < chunks; ++index) {
      Chunk chunk{share(tiles, chunks, index), 1};
      for (Index tile = chunk.tiles.begin; tile < chunk.tiles.end; ++tile) {
        chunk.quads += tiling_.taps_of(tiling_.tiles[tile]) * conv_.quads_per_tap();
      }
      chunks_.push_back(chunk);
    }
  }

  // Writes the window of each output pixel as one row of `depth` bytes.
  void gather(const std::uint8_t* input, Range pixels, std::uint8_t* rows) const {
    const Axis &y = window_.y, &x = window_.x;
    const Range interior = x.interior();
    for (Index pixel = pixels.begin; pixel < pixels.end;) {
      const Index line = pixel / x.out, column = pixel % x.out;
      const Index count = interior.contains(column) ? std::min(interior.end - column, pixels.end - pixel) : 1;
      const Index image = line / y.out * y.size * x.size * conv_.layer.groups * conv_.layer.group_inputs;
      gather_alike(input + image, line % y.out, column, count, rows + (pixel - pixels.begin) * conv_.depth);
      pixel += count;
    }
  }

  // The same for `count` neighbours, whose windows all meet the padding in the same way.
  void gather_alike(const std::uint8_t* image, Index row, Index column, Index count,
                    std::uint8_t* rows) const {
    const Layer& layer = conv_.layer;
    const Axis &y = window_.y, &x = window_.x;
    const Range ys = y.taps(row), xs = x.taps(column);
    const Index channels = layer.group_inputs, pixel_size = layer.groups * channels;
    if (ys.size() * xs.size() < layer.taps()) std::memset(rows, layer.input_zero_point, count * conv_.depth);
    const Index joined = layer.groups == 1 && x.dilation == 1 ? xs.size() : 1;
    for (Index tap_y = ys.begin; tap_y < ys.end; ++tap_y) {
      for (Index tap_x = xs.begin; tap_x < xs.end; tap_x += joined) {
        const Index from =
            (y.start(row) + tap_y * y.dilation) * x.size + x.start(column) + tap_x * x.dilation;
        conv_.dot.copy_runs(image + from * pixel_size, x.stride * pixel_size,
                            rows + (tap_y * x.kernel + tap_x) * channels, conv_.depth, joined * channels,
                            count);
      }
    }
  }

  const Conv& conv_;
  const Window window_;
  const Tiling tiling_;
  std::vector<Chunk> chunks_;
  Index panel_sets_;
};

std::unique_ptr<Step> Conv::bind(const Operands& operands, const Attributes& attributes, int threads) const {
  return std::make_unique<ConvStep>(*this, layer.place(operands, attributes), threads);
}

std::unique_ptr<Kernel> make_conv(const Microkernels& micro, const Attributes& attributes,
                                  WeightStore& store) {
  return std::make_unique<Conv>(micro.dot, attributes, store);
}

const Registration kRegistration("conv", make_conv);

}  // namespace
}  // namespace quantkit
