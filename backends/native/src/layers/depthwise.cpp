// Depthwise conv.
//
// Four input rows are interleaved into a band, in which each channel of each pixel is one quad. Two
// neighbouring output rows read the same bands, each with weights that are zero for the rows it does not see.
#include <cstring>

#include "caches.h"
#include "layers/wide.h"

namespace quantkit {
namespace {

constexpr int kPhases = 2;
constexpr Index kItemWork = 1 << 17;  // In multiplications.
constexpr Index kItemRows = 14;       // With fewer, the bands that neighbouring items both fill would count.
constexpr Index kThreadRows = 7;      // But they cost less than an input from another core's cache.

class Depthwise final : public Kernel {
 public:
  // What the upper or the lower output row of a pair needs.
  struct Phase {
    std::vector<Index> bands;  // Counted from the first input row of the pair.
    std::vector<PackedPanel> panels;
  };

  Depthwise(const DotKernels& dot, const Attributes& attributes, WeightStore& store)
      : dot(dot), layer(attributes), wide(layer.input_size > 1), band_rows(wide ? 2 : dot.band_rows) {
    require(layer.group_inputs == 1 && layer.groups == layer.out_channels, "the conv is not depthwise");
    const Weights weights(layer, attributes);
    for (const Range channels : split_channels(0, layer.out_channels, dot)) {
      for (int phase = 0; phase < kPhases; ++phase) pack(weights, channels, phase, store);
    }
  }

  std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const override;

  const DotKernels& dot;
  const Layer layer;
  const bool wide;
  const Index band_rows;
  Phase phases[kPhases];

 private:
  void pack(const Weights& weights, Range channels, int phase, WeightStore& store) {
    const auto row_of = [&](Index tap) { return phase * layer.y.stride + tap * layer.y.dilation; };
    const Index depth = band_rows;
    std::vector<Index>& bands = phases[phase].bands;
    std::vector<Index> band_of_tap;
    bands.clear();
    for (Index tap = 0; tap < layer.y.kernel; ++tap) {
      if (bands.empty() || bands.back() != row_of(tap) / depth) bands.push_back(row_of(tap) / depth);
      band_of_tap.push_back(std::ssize(bands) - 1);
    }

    const Index width = layer.x.kernel, quads = std::ssize(bands) * width;
    std::vector<std::int16_t> filter(layer.taps()), rows(channels.size() * quads * depth);
    for (Index lane = 0; lane < channels.size(); ++lane) {
      weights.centered(channels.begin + lane, filter.data());
      for (Index y = 0; y < layer.y.kernel; ++y) {
        for (Index x = 0; x < width; ++x) {
          rows[(lane * quads + band_of_tap[y] * width + x) * depth + row_of(y) % depth] =
              filter[y * width + x];
        }
      }
    }
    PackedPanel& packed = phases[phase].panels.emplace_back(layer, channels, quads, dot, store);
    depth == kQuad ? packed.pack(layer, weights, rows, 1, dot) : packed.pack_pairs(layer, weights, rows);
  }
};

// Each thread keeps the bands that it needs in a ring of slots, and fills a slot when it first meets a band.
class DepthwiseStep final : public Step {
 public:
  DepthwiseStep(const Depthwise& kernel, const Window& window, int threads)
      : kernel_(kernel),
        window_(window),
        pitch_(window.y.stride % 2 ? 2 : kernel.band_rows),
        slots_(kernel.phases[kPhases - 1].bands.back() * kernel.band_rows / pitch_ + 1) {
    const DotKernels& dot = kernel.dot;
    const Axis &y = window.y, &x = window.x;
    const Index widest = kernel.phases[0].panels[0].vectors * dot.lanes * kQuad;
    // Wide images are cut into strips, so that the rings stay in L1, with any partial sums.
    const Index planes = kernel.layer.planes,
                column_size = (planes * slots_ * x.stride + planes - 1) * widest;
    const Index tiles = std::max<Index>(1, caches().level1 * 2 / 3 / (column_size * dot.rows));
    strip_width_ = round_up(divide_up(x.out, divide_up(x.out, tiles * dot.rows)), dot.rows);
    band_width_ = (std::min(strip_width_, x.out) - 1) * x.stride + x.span();
    ring_size_ = checked_product(checked_product(slots_, band_width_), widest);
    sums_at_ = checked_product(ring_size_, planes);
    tags_at_ = checked_sum(sums_at_, BytePasses<DepthwiseTask>::scratch_size(kernel.layer, dot));
    sources_at_ = checked_sum(tags_at_, slots_ * sizeof(Index));
    scratch_size =
        checked_sum(sources_at_, checked_product(slots_, kPhases * y.kernel * x.kernel * sizeof(Index)));
    padding_ = kernel.layer.padding(std::min(band_width_, x.size) * kernel.layer.out_channels);

    // Threads split the rows, as they do in the layers before and after, unless the image is small.
    const Index work = window.output_pixels() * kernel.layer.out_channels * kernel.layer.taps();
    const Index worthwhile = std::max<Index>(1, work / kItemWork / window.images);
    const Index panels = std::ssize(kernel.phases[0].panels);
    const Index for_threads = std::min(threads / window.images, y.out / kThreadRows);
    row_sets_ = std::clamp<Index>(std::max(y.out / kItemRows, for_threads), 1, worthwhile);
    if (row_sets_ > threads) row_sets_ -= row_sets_ % threads;
    const Index wanted = divide_up(std::min<Index>(threads, worthwhile), window.images * row_sets_);
    panel_sets_ = std::min(wanted, panels);
    items = window.images * row_sets_ * panel_sets_;
  }

  void run(Index item, std::uint8_t* const* data, std::uint8_t* scratch) const override {
    const std::vector<PackedPanel>& all = kernel_.phases[0].panels;
    const Range panels = share(std::ssize(all), panel_sets_, item % panel_sets_);
    const Range pairs = share(divide_up(window_.y.out, kPhases), row_sets_, item / panel_sets_ % row_sets_);
    const Range rows{pairs.begin * kPhases, std::min(pairs.end * kPhases, window_.y.out)};
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      if (panel == panels.begin || all[panel].vectors != all[panel - 1].vectors)
        list_sources(all[panel], scratch);
      prefetch_after(kernel_.phases[kPhases - 1].panels[panel]);
      for (Index column = 0; column < window_.x.out; column += strip_width_) {
        const Range columns{column, std::min(column + strip_width_, window_.x.out)};
        run_strip(item / panel_sets_ / row_sets_, panel, rows, columns, data, scratch);
      }
    }
  }

 private:
  static void prefetch_after(const PackedPanel& packed) {
    for (Index ahead = 0; ahead < kPhases * packed.size(); ahead += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(packed.end_address() + ahead));
    }
  }

  Index pixel_size(const PackedPanel& packed) const { return packed.vectors * kernel_.dot.lanes * kQuad; }

  // The slot of one of a pair's bands, given that of the band at the pair's first row.
  Index slot_of(Index band, Index first_slot) const {
    const Index slot = first_slot + band * (pitch_ == kernel_.band_rows ? 1 : 2);
    return slot < slots_ ? slot : slot - slots_;
  }

  Index* sources(Index first_slot, int phase, std::uint8_t* scratch) const {
    return reinterpret_cast<Index*>(scratch + sources_at_) +
           (first_slot * kPhases + phase) * kernel_.layer.taps();
  }

  // Where the quads of the weights find their input, for each turn of the ring.
  void list_sources(const PackedPanel& packed, std::uint8_t* scratch) const {
    for (Index first_slot = 0; first_slot < slots_; ++first_slot) {
      for (int phase = 0; phase < kPhases; ++phase) {
        Index* source = sources(first_slot, phase, scratch);
        for (const Index band : kernel_.phases[phase].bands) {
          for (Index tap = 0; tap < window_.x.kernel; ++tap) {
            *source++ =
                (slot_of(band, first_slot) * band_width_ + tap * window_.x.dilation) * pixel_size(packed);
          }
        }
      }
    }
  }

  void run_strip(Index image, Index panel, Range rows, Range columns, std::uint8_t* const* data,
                 std::uint8_t* scratch) const {
    const DotKernels& dot = kernel_.dot;
    const Layer& layer = kernel_.layer;
    const Axis &y = window_.y, &x = window_.x;
    const PackedPanel& packed = kernel_.phases[0].panels[panel];
    const Index start =
        (image * y.size * x.size * layer.out_channels + packed.channels.begin) * layer.input_size;
    const Range seen{x.start(columns.begin), x.start(columns.end - 1) + x.span()};
    const EvenTiles tiles(columns.size(), divide_up(columns.size(), dot.rows));

    const auto task_of = [&](const Depthwise::Phase& phase) {
      return DepthwiseTask{
          {phase.panels[panel].panel(), layer.destination(data, 0, packed.channels.begin), layer.epilogue},
          scratch,
          std::ssize(phase.bands) * x.kernel,
          x.stride * pixel_size(packed),
          x.stride == 1 && x.dilation == 1 ? x.kernel : 0,
          kernel_.wide,
          layer.upper_bias.empty() ? nullptr : &layer.upper_bias[packed.channels.begin]};
    };
    const DepthwiseTask tasks[kPhases] = {task_of(kernel_.phases[0]), task_of(kernel_.phases[1])};

    auto* tags = reinterpret_cast<Index*>(scratch + tags_at_);  // The row at which each slot's band starts.
    std::fill_n(tags, slots_, -1);
    const Index turn = kPhases * y.stride / pitch_ % slots_;
    for (Index row = rows.begin, first_slot = 0; row < rows.end; ++row) {
      const int phase = row & 1;
      for (const Index band : kernel_.phases[phase].bands) {
        const Index top = (row - phase) * y.stride + band * kernel_.band_rows,
                    slot = slot_of(band, first_slot);
        if (tags[slot] == top) continue;
        for (int plane = 0; plane < layer.planes; ++plane) {
          fill_band(layer.input(data, plane) + start, plane, packed, top - y.before, seen, tags[slot] < 0,
                    scratch + plane * ring_size_ + slot * band_width_ * pixel_size(packed));
        }
        tags[slot] = top;
      }
      const Index* const quads = sources(first_slot, phase, scratch);
      const Index first_pixel = (image * y.out + row) * x.out + columns.begin;
      if (layer.planes == 1) {
        tiles.each([&](Index height, Index column, Index count) {
          dot.depthwise[height - 1][packed.vectors - 1](tasks[phase], quads, first_pixel, column, count);
        });
      } else {
        BytePasses passes(layer, dot, packed, tasks[phase], scratch + sums_at_);
        passes.run(first_pixel, tiles,
                   [&](DepthwiseTask& task, int plane, Index height, Index column, Index count) {
                     task.bands = scratch + plane * ring_size_;
                     dot.depthwise[height - 1][packed.vectors - 1](task, quads, -column, column, count);
                   });
      }
      if (phase == 1) first_slot = slot_of(0, first_slot + turn);
    }
  }

  // The margins are alike in every band of a strip, so a slot needs them only when it is first used.
  void fill_band(const std::uint8_t* input, int plane, const PackedPanel& packed, Index top, Range columns,
                 bool margins, std::uint8_t* band) const {
    const DotKernels& dot = kernel_.dot;
    const Index step = kernel_.layer.out_channels * kernel_.layer.input_size, size = pixel_size(packed);
    const Index begin = std::clamp<Index>(0, columns.begin, columns.end);
    const Index end = std::clamp(window_.x.size, begin, columns.end);
    if (margins) {
      // Each offset is zero or the sign bit.
      const int zero_point =
          kernel_.layer.zero_point(plane) ^ (kernel_.wide ? kWideOffset : dot.input_offset);
      const std::uint32_t word = zero_point * (kernel_.band_rows == kQuad ? 0x01010101u : 0x00010001u);
      auto* const words = reinterpret_cast<std::uint32_t*>(band);
      std::fill_n(words, (begin - columns.begin) * size / kQuad, word);
      std::fill_n(words + (end - columns.begin) * size / kQuad, (columns.end - end) * size / kQuad, word);
    }
    if (begin == end) return;
    const std::uint8_t* const padding = padding_.data() + plane * padding_.size() / kMaxPlanes;
    const std::uint8_t* rows[kQuad];
    for (Index row = top; row < top + kernel_.band_rows; ++row) {
      const bool inside = Range{0, window_.y.size}.contains(row);
      rows[row - top] = inside ? input + (row * window_.x.size + begin) * step : padding;
    }
    const auto interleave = (kernel_.wide ? dot.interleave_wide : dot.interleave)[packed.vectors - 1];
    interleave(rows, step, static_cast<int>(packed.channels.size()), end - begin,
               band + (begin - columns.begin) * size);
  }

  const Depthwise& kernel_;
  const Window window_;
  const Index pitch_;  // The rows from one band to the next.
  const Index slots_;
  Index strip_width_, band_width_, row_sets_, panel_sets_;
  Index ring_size_, sums_at_, tags_at_, sources_at_;  // The scratch memory starts with a ring for each plane.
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
