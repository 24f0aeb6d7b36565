#include "layers/conv.h"

#include <optional>

#include "caches.h"
#include "layers/gathering.h"
#include "layers/tiling.h"
#include "layers/wide.h"

namespace quantkit {
namespace {

// An item of this many multiplications takes a few microseconds, which hides the cost of handing it out.
constexpr Index kItemWork = 1 << 20;
// Finishing an output takes as long as this many multiplications.
constexpr Index kEpilogueWork = 16;
// And so does fetching a weight from memory.
constexpr Index kStreamingWork = 16;
// With fewer tiles for each panel than this, a core would use up weights faster than memory delivers them.
constexpr Index kTilesPerPanel = 6;

// An item is one chunk of tiles against one set of panels. Where that is long, it is one part of the chunk,
// so that a thread which is done early can take over a little from a slower one.
class ConvStep final : public Step {
 public:
  ConvStep(const Conv& conv, const Window& window, int threads)
      : conv_(conv), pixels_(window.output_pixels()) {
    const Layer& layer = conv.layer;
    if (conv.gathers) {
      gathering_.emplace(conv.dot, layer, window, conv.depth);
    } else if (!window.y.is_identity() || !window.x.is_identity()) {
      // A layer of one tap may flip its input, and then padding adds to the sums.
      const bool skip_padding = conv.taps > 1 && layer.zero_point(0) == conv.dot.input_offset &&
                                layer.zero_point(1) == conv.dot.input_offset;
      tiling_.emplace(
          window, Tiling::Options{
                      .rows = conv.dot.rows, .skip_padding = skip_padding, .join_taps = layer.groups == 1});
    }
    tiles_ = tiling_ ? std::ssize(tiling_->tiles) : divide_up(pixels_, conv.dot.rows);
    divide_work(window, threads);
    scratch_size = layer.planes * gathered_size_ + BytePasses<ConvTask>::scratch_size(layer, conv.dot);
  }

  void run(Index item, std::uint8_t* const* data, std::uint8_t* scratch) const override {
    const Layer& layer = conv_.layer;
    const Range tiles = share(tiles_, chunks_ * parts_, item / parts_ / panel_sets_ * parts_ + item % parts_);
    const Range panels = share(std::ssize(conv_.panels), panel_sets_, item / parts_ % panel_sets_);
    const Index panels_per_group = std::ssize(conv_.panels) / layer.groups;
    const Range pixels = tiling_ ? Range{} : Range{first_pixel(tiles.begin), first_pixel(tiles.end)};
    const Index quads =
        (tiling_ ? tiling_->taps_of(tiles) : tiles.size()) * conv_.quads_per_tap() * layer.planes;

    ConvTask task;
    task.epilogue = layer.epilogue;
    task.bytes_per_pixel = gathering_ ? conv_.depth : layer.groups * layer.group_inputs;
    task.quads_per_tap = conv_.quads_per_tap();
    task.spans = tiling_ ? tiling_->spans.data() : nullptr;
    task.padding = conv_.padding.data();
    const std::uint8_t* planes[kMaxPlanes] = {};
    for (Index index = panels.begin; index < panels.end; ++index) {
      const Index group = index / panels_per_group;
      for (int plane = 0; plane < layer.planes; ++plane) {
        if (!gathering_) {
          planes[plane] =
              layer.input(data, plane) + pixels.begin * task.bytes_per_pixel + group * layer.group_inputs;
        } else if (index == panels.begin || index % panels_per_group == 0) {
          gathering_->gather(data, plane, group, pixels, scratch + plane * gathered_size_);
          planes[plane] = scratch + plane * gathered_size_;
        }
      }
      task.input = planes[0];
      const PackedPanel& packed = conv_.panels[index];
      task.panel = packed.panel();
      if (index + 1 < std::ssize(conv_.panels)) conv_.panels[index + 1].prefetch_lists();
      task.destination = layer.destination(data, pixels.begin, packed.channels.begin);
      const Range ahead = needed_next(item, packed, pixels, data[0]);
      task.prefetch = ahead.begin;
      task.prefetch_step = std::min(kCacheLine, divide_up(ahead.size(), quads + 1));
      if (layer.planes > 1 && layer.sums_fit_int32 && !tiling_) {
        task.high_input = planes[1];
        task.high_bias = &layer.high_bias[packed.channels.begin];
      }
      if (layer.planes > 1 && !task.high_input) {
        run_by_bytes(task, packed, planes, tiles, pixels.size(), scratch + kMaxPlanes * gathered_size_);
      } else if (tiling_) {
        for (const Tile& tile : std::span(tiling_->tiles).subspan(tiles.begin, tiles.size())) {
          conv_.dot.conv[tile.rows - 1][packed.vectors - 1](task, tile);
        }
      } else {
        EvenTiles(pixels.size(), tiles.size()).each([&](Index rows, Index first, Index count) {
          conv_.dot.pointwise[rows - 1][packed.vectors - 1](task, first, count);
        });
      }
    }
  }

 private:
  void run_by_bytes(const ConvTask& whole, const PackedPanel& packed, const std::uint8_t* const* planes,
                    Range tiles, Index pixels, std::uint8_t* scratch) const {
    const DotKernels& dot = conv_.dot;
    BytePasses passes(conv_.layer, dot, packed, whole, scratch);
    if (!tiling_) {
      return passes.run(0, EvenTiles(pixels, tiles.size()),
                        [&](ConvTask& task, int plane, Index rows, Index first, Index count) {
                          task.input = planes[plane] + first * task.bytes_per_pixel;
                          dot.pointwise[rows - 1][packed.vectors - 1](task, 0, count);
                        });
    }
    for (Index index = tiles.begin; index < tiles.end; ++index) {
      passes.run(tiling_->tiles[index], [&](ConvTask& task, int plane, const Tile& tile) {
        task.input = planes[plane];
        task.padding = whole.padding + plane * conv_.padding.size() / kMaxPlanes;
        dot.conv[tile.rows - 1][packed.vectors - 1](task, tile);
      });
    }
  }

  // Tiles differ in height by one at most.
  Index first_pixel(Index tile) const {
    return tile * conv_.dot.rows - tile * (tiles_ * conv_.dot.rows - pixels_) / tiles_;
  }

  // The addresses to fetch during one panel, at an even pace. As a rule those are the next panel's. But once
  // all weights are in cache, it is this panel's share of the memory that the next chunk will write.
  Range needed_next(Index item, const PackedPanel& packed, Range pixels, const std::uint8_t* output) const {
    if (tiling_ || panel_sets_ * parts_ > 1 || item == 0 || item + 1 == items) {
      const auto end = static_cast<Index>(packed.end_address());
      const Range part = share(packed.size(), parts_, item % parts_);
      return {end + part.begin, end + part.end};
    }
    const Index size = size_of(conv_.layer.epilogue.output);
    const Index chunk =
        reinterpret_cast<std::intptr_t>(output) + pixels.end * conv_.layer.out_channels * size;
    return {chunk + pixels.size() * packed.channels.begin * size,
            chunk + pixels.size() * packed.channels.end * size};
  }

  // Threads split the pixels wherever they can, so that each finds its input in its own cache.
  void divide_work(const Window& window, Index threads) {
    const Layer& layer = conv_.layer;
    const Index panels = std::ssize(conv_.panels), rows = conv_.dot.rows;
    const Index work = checked_product(std::max(pixels_, kStreamingWork),
                                       (conv_.depth + kEpilogueWork) * layer.out_channels);
    const Index worthwhile = std::max<Index>(1, work / (kItemWork / layer.planes));
    if (gathering_) {
      const Index tiles_per_chunk =
          std::clamp<Index>(caches().level1 / 3 / (rows * conv_.depth * layer.planes), 1, tiles_);
      chunks_ = divide_up(tiles_, tiles_per_chunk);
      gathered_size_ = round_up(tiles_per_chunk * rows * conv_.depth + kCopySlack, kCacheLine);
      panel_sets_ = std::min(panels, divide_up(std::min(threads, worthwhile), chunks_));
    } else if (conv_.depth * layer.out_channels <= caches().level2 / 6 && tiles_ >= 16 * threads) {
      // The weights stay in cache while the pixels pass by.
      chunks_ = std::min({worthwhile, tiles_ / 8, std::max(tiles_ / 24, 8 * threads)});
      if (chunks_ > threads) chunks_ -= chunks_ % threads;
      panel_sets_ = 1;
    } else {
      // A chunk's input stays in cache while the weights pass by.
      const Index input = window.images * window.y.size * window.x.size * layer.group_inputs;
      chunks_ = std::max(divide_up(input, caches().level2 / 2 / layer.planes),
                         std::min({threads, worthwhile, tiles_ / kTilesPerPanel}));
      if (chunks_ > threads) chunks_ = round_up(chunks_, threads);
      panel_sets_ = std::min(panels, divide_up(worthwhile, chunks_));
      while (chunks_ * panel_sets_ < std::min(worthwhile, 2 * threads - 1)) ++chunks_;
      chunks_ = std::min(chunks_, tiles_);
      const Index most_parts = threads == 1 ? 1 : std::min<Index>(4, tiles_ / chunks_);
      parts_ = std::clamp<Index>(worthwhile / (2 * chunks_ * panel_sets_), 1, most_parts);
    }
    items = chunks_ * panel_sets_ * parts_;
  }

  const Conv& conv_;
  const Index pixels_;
  // With neither, each output reads the input pixel of its own number.
  std::optional<Gathering> gathering_;
  std::optional<Tiling> tiling_;
  Index tiles_, chunks_, panel_sets_, parts_ = 1;
  Index gathered_size_ = 0;  // For each plane.
};

std::unique_ptr<Kernel> make_conv(const Microkernels& micro, const Attributes& attributes,
                                  WeightStore& store) {
  auto kernel = micro.matrix ? make_matrix_conv(micro, attributes, store) : nullptr;
  return kernel ? std::move(kernel) : std::make_unique<Conv>(micro.dot, attributes, store);
}

const Registration kRegistration("conv", make_conv);

}  // namespace

std::unique_ptr<Step> Conv::bind(const Operands& operands, const Attributes& attributes, int threads) const {
  return std::make_unique<ConvStep>(*this, layer.place(operands, attributes), threads);
}

}  // namespace quantkit
