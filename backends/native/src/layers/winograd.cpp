// Dense 3x3 conv of stride 1 by Winograd's F(4x4, 3x3), which takes a quarter of the multiplications.
#include <array>
#include <mutex>
#include <optional>

#include "caches.h"
#include "layers/conv.h"
#include "micro/winograd_kernels.h"

namespace quantkit::winograd {
namespace {

// Each block transforms all weights anew, which costs as much as two or three more tiles.
constexpr Index kFewestTiles = 16, kMostTiles = 128;
// Each item transforms its block's inputs, which costs as much as a few more output channels.
constexpr Index kItemChannels = 128;
// The vector instructions that transform a vector of filters, of a tile's inputs, and of its outputs.
constexpr double kFilterCost = 130, kInputCost = 250, kOutputCost = 150;
// Those of a product of quads and of pairs, without VNNI. The first includes a few extra weights.
constexpr double kSaturatingQuadCost = 3.4, kSaturatingPairCost = 2;
// The direct loops are this much nearer to their peak, with VNNI and without.
constexpr double kLeastGain = 1.2;

DotKernels with_whole_weights(DotKernels dot) {
  dot.pairs_saturate = false;
  return dot;
}

// The weights are packed once, as the direct loops read them, so each shape can take the faster method.
class Winograd final : public Kernel {
 public:
  Winograd(const Microkernels& micro, const Attributes& attributes, WeightStore& store)
      : loops(micro.winograd),
        dot(with_whole_weights(micro.dot)),
        conv(dot, attributes, store),
        saturates(micro.dot.pairs_saturate) {
    require(loops.transform_inputs, "this instruction set has no loops for Winograd's method");
    const auto fits = [](Slide axis) { return axis.kernel == 3 && axis.stride == 1 && axis.dilation == 1; };
    require(fits(conv.layer.y) && fits(conv.layer.x) && conv.layer.groups == 1 && !conv.gathers,
            "Winograd's method needs a dense 3x3 window over whole quads");
    require(std::ranges::none_of(conv.panels, &PackedPanel::extras), "Winograd's method needs 8-bit weights");
  }

  std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const override;

  const Kernels& loops;
  const DotKernels dot;
  const Conv conv;
  const bool saturates;

 private:
  // Where whole weights could saturate, the direct loops need a copy. Only tiny maps ever ask for it.
  const Conv& direct() const {
    if (!saturates) return conv;
    std::call_once(once_, [&] {
      WeightStore store(conv.depth * conv.layer.out_channels);
      for (PackedPanel& packed : split_.emplace(conv).panels) packed = packed.split(conv.taps, store);
    });
    return *split_;
  }

  mutable std::once_flag once_;
  mutable std::optional<Conv> split_;
};

// An item is one block of tiles against one set of panels.
class WinogradStep final : public Step {
 public:
  WinogradStep(const Kernels& loops, const Conv& conv, const Window& window, int threads)
      : loops_(loops),
        conv_(conv),
        width_(kVectors * conv.dot.lanes),
        window_(window),
        across_(divide_up(window.x.out, kOutputs)),
        down_(divide_up(window.y.out, kOutputs)),
        tiles_(window.images * down_ * across_),
        chunks_(divide_up(conv.layer.group_inputs, kChunk)) {
    divide_work(threads);
    // With an odd number of cache lines between them, a tile's 36 points do not compete for one set of L1.
    const auto spaced = [&](Index bytes) {
      return (divide_up(divide_up(tiles_, blocks_) * bytes, kCacheLine) | 1) * kCacheLine;
    };
    points_step_ = spaced(kChunk * sizeof(std::int16_t));
    sums_step_ = spaced(width_ * sizeof(std::int32_t));
    filters_size_ = kInputs * kChunk * width_ * sizeof(std::int16_t);
    points_size_ = kPoints * chunks_ * points_step_;
    const Index planes = conv.layer.planes;
    partial_size_ =
        planes == 1 ? 0 : divide_up(tiles_, blocks_) * kTilePixels * width_ * sizeof(std::int32_t);
    scratch_size = filters_size_ + kPoints * sums_step_ + planes * (points_size_ + partial_size_);
  }

  void run(Index item, std::uint8_t* const* data, std::uint8_t* scratch) const override {
    const Layer& layer = conv_.layer;
    const Range range = share(tiles_, blocks_, item / panel_sets_);
    std::array<Tile, kMostTiles> tiles;
    const auto begin = tiles.begin(), end = begin + range.size();
    for (Index index = 0; index < range.size(); ++index) tiles[index] = tile(range.begin + index);
    const auto low = std::partition(begin, end, [](const Tile& tile) { return tile.height == kOutputs; });
    const auto wide = std::partition(begin, low, [](const Tile& tile) { return tile.width < kOutputs; });

    std::uint8_t* const points = scratch + filters_size_ + kPoints * sums_step_;
    Block blocks[kMaxPlanes];
    for (int plane = 0; plane < layer.planes; ++plane) {
      blocks[plane] = {.tiles = tiles.data(),
                       .count = static_cast<int>(range.size()),
                       .first_wide = static_cast<int>(wide - begin),
                       .end_tall = static_cast<int>(low - begin),
                       .input = layer.input(data, plane),
                       .padding = conv_.padding.data() + plane * conv_.padding.size() / kMaxPlanes,
                       .channels = layer.group_inputs,
                       .input_width = window_.x.size,
                       .output_width = window_.x.out,
                       .points = reinterpret_cast<std::int16_t*>(points + plane * points_size_),
                       .points_step = points_step_ / Index{sizeof(std::int16_t)},
                       .sums = reinterpret_cast<std::int32_t*>(scratch + filters_size_),
                       .sums_step = sums_step_ / Index{sizeof(std::int32_t)},
                       .filters = reinterpret_cast<std::int16_t*>(scratch)};
      loops_.transform_inputs(blocks[plane]);
    }

    const Range panels = share(std::ssize(conv_.panels), panel_sets_, item % panel_sets_);
    for (const PackedPanel& packed : std::span(conv_.panels).subspan(panels.begin, panels.size())) {
      for (Index first = 0; first < packed.channels.size(); first += width_) {
        const Task task = part_of(packed, first, data);
        if (layer.planes == 1) {
          loops_.convolve[vectors_of(task) - 1](blocks[0], task);
        } else {
          run_by_bytes(blocks, task, packed.channels.begin + first, points + kMaxPlanes * points_size_);
        }
      }
    }
  }

  // The instructions of the direct loops over those of this method.
  double gain(bool saturates) const {
    const auto taps_along = [&](const Axis& axis) {
      if (conv_.layer.input_zero_point != 0) return axis.out * axis.kernel;
      Index taps = 0;  // The direct loops skip padding of zeros.
      for (Index output = 0; output < axis.out; ++output) taps += axis.taps(output).size();
      return taps;
    };
    const double vectors = divide_up(conv_.layer.out_channels, conv_.dot.lanes);
    const double quads = conv_.quads_per_tap() * vectors;
    const double direct = quads * window_.images * taps_along(window_.y) * taps_along(window_.x);
    const double products = 2 * quads * tiles_ * kPoints, filters = 2 * quads * blocks_;
    const double inputs = panel_sets_ * divide_up(conv_.layer.group_inputs, 2 * conv_.dot.lanes);
    const double transforms = filters * kFilterCost + tiles_ * (inputs * kInputCost + vectors * kOutputCost);
    if (!saturates) return direct / (products + transforms);
    return direct * kSaturatingQuadCost / (products * kSaturatingPairCost + transforms);
  }

 private:
  static constexpr Index kTilePixels = kOutputs * kOutputs;

  Index vectors_of(const Task& task) const { return divide_up(task.panel.channels, conv_.dot.lanes); }

  // As in layers/wide.h. The partial sums lie tile after tile.
  void run_by_bytes(const Block (&blocks)[kMaxPlanes], const Task& task, Index channel,
                    std::uint8_t* scratch) const {
    const Index vectors = vectors_of(task), line = vectors * conv_.dot.lanes;
    const std::span tiles(blocks[0].tiles, blocks[0].count);
    std::array<Tile, kMostTiles> numbered;
    for (Index index = 0; index < std::ssize(tiles); ++index) {
      numbered[index] = tiles[index];
      numbered[index].pixel = index * kTilePixels;
    }
    Task partial = task;
    partial.epilogue = {.output = Stored::kPartialSums};
    for (int plane = 0; plane < kMaxPlanes; ++plane) {
      Block block = blocks[plane];
      block.tiles = numbered.data();
      block.output_width = kOutputs;
      partial.destination = {.output = scratch + plane * partial_size_, .channels_per_pixel = line};
      loops_.convolve[vectors - 1](block, partial);
    }
    const auto* const sums = reinterpret_cast<const std::int32_t*>(scratch);
    for (Index index = 0; index < std::ssize(tiles); ++index) {
      for (Index row = 0; row < tiles[index].height; ++row) {
        const std::int32_t* const low = sums + (index * kTilePixels + row * kOutputs) * line;
        conv_.dot.join_bytes[vectors - 1](task, {.low = low,
                                                 .high = low + partial_size_ / sizeof *low,
                                                 .high_bias = &conv_.layer.high_bias[channel],
                                                 .fit_int32 = conv_.layer.sums_fit_int32,
                                                 .rows = tiles[index].width,
                                                 .first_pixel = tiles[index].pixel + row * window_.x.out});
      }
    }
  }

  Task part_of(const PackedPanel& packed, Index first, std::uint8_t* const* data) const {
    const Layer& layer = conv_.layer;
    Panel panel = packed.panel();
    panel.bias += first, panel.multipliers += first, panel.gains += first, panel.shifts += first;
    panel.weights += first * kQuad;
    panel.channels = static_cast<int>(std::min(width_, panel.channels - first));
    return {{panel, layer.destination(data, 0, packed.channels.begin + first), layer.epilogue},
            conv_.quads_per_tap(),
            packed.vectors * conv_.dot.lanes * kQuad,
            packed.end_address() + first * conv_.depth};
  }

  Tile tile(Index number) const {
    const Index image = number / across_ / down_, y = number / across_ % down_ * kOutputs,
                x = number % across_ * kOutputs;
    const auto inside = [](const Axis& axis, Index output) {
      const auto before = [&](Index position) {
        return 1 << std::clamp<Index>(position - axis.start(output), 0, kInputs);
      };
      return static_cast<std::uint8_t>(before(axis.size) - before(0));
    };
    const auto outputs = [](const Axis& axis, Index first) {
      return static_cast<std::uint8_t>(std::min<Index>(kOutputs, axis.out - first));
    };
    const Axis &rows = window_.y, &columns = window_.x;
    return {(image * rows.size + rows.start(y)) * columns.size + columns.start(x),
            (image * rows.out + y) * columns.out + x,
            inside(rows, y),
            inside(columns, x),
            outputs(rows, y),
            outputs(columns, x)};
  }

  // A block's points and sums stay in L2. Threads split the tiles wherever blocks stay large enough, so that
  // each finds its input in its own cache, and otherwise the panels.
  void divide_work(Index threads) {
    const Index tile_bytes = kPoints * (conv_.layer.planes * chunks_ * kChunk * sizeof(std::int16_t) +
                                        width_ * sizeof(std::int32_t));
    const Index cached = std::clamp<Index>(caches().level2 * 2 / 3 / tile_bytes, kFewestTiles, kMostTiles);
    blocks_ = std::max(divide_up(tiles_, cached), std::min(threads, tiles_ / kFewestTiles));
    if (blocks_ > threads) blocks_ = std::min(round_up(blocks_, threads), tiles_);
    const Index panels = std::ssize(conv_.panels);
    const Index spare = threads == 1 || blocks_ >= 4 * threads ? 1 : conv_.layer.out_channels / kItemChannels;
    panel_sets_ = std::min(panels, std::max(divide_up(threads, blocks_), spare));
    items = blocks_ * panel_sets_;
  }

  const Kernels& loops_;
  const Conv& conv_;
  const Index width_;  // The output channels that are computed at a time.
  const Window window_;
  const Index across_, down_, tiles_, chunks_;
  Index blocks_, panel_sets_;
  Index points_step_, sums_step_, filters_size_;  // In bytes.
  Index points_size_, partial_size_;              // For each plane.
};

std::unique_ptr<Step> Winograd::bind(const Operands& operands, const Attributes& attributes,
                                     int threads) const {
  auto step = std::make_unique<WinogradStep>(loops, conv, conv.layer.place(operands, attributes), threads);
  if (step->gain(saturates) < kLeastGain) return direct().bind(operands, attributes, threads);
  return step;
}

std::unique_ptr<Kernel> make_winograd(const Microkernels& micro, const Attributes& attributes,
                                      WeightStore& store) {
  return std::make_unique<Winograd>(micro, attributes, store);
}

const Registration kRegistration("winograd", make_winograd);

}  // namespace
}  // namespace quantkit::winograd
