// An fc whose weights have 4 or 8 bits and a scale for each block: packing, and the split into items.
#include <algorithm>
#include <bit>
#include <functional>

#include "micro/block_kernels.h"
#include "micro/vectors.h"
#include "ops/nest.h"
#include "ops/scalars.h"

namespace quantkit::blocks {
namespace {

constexpr Index kItemWork = 1 << 15;  // In multiplications.
constexpr Index kItemsPerThread = 2;

std::uint32_t in_short_units(float scale) { return std::bit_cast<std::uint32_t>(scale / kShortScaleUnit); }

bool fits_short(float scale) {
  const std::uint32_t bits = in_short_units(scale);
  return (bits & ~kShortScaleBits) == 0 && (scale == 0 || std::isnormal(std::bit_cast<float>(bits)));
}

Wide shortened(float scale) {
  const std::uint32_t bits = in_short_units(scale);
  return (bits >> 16 & 0x8000) | (bits >> 13 & 0x7FFF);
}

struct BlockFc final : Kernel {
  BlockFc(const Microkernels& micro, const Attributes& attributes, WeightStore& store)
      : kernels(*micro.blocks),
        features(attributes.integer("features", 1)),
        filters(attributes.integer("filters", 1)),
        panels(divide_up(filters, kernels.panel_width)),
        bits(attributes.flag("has_8_bits") ? 8 : 4),
        sign(attributes.flag("signed") << (bits - 1)),
        has_zero_points(attributes.flag("has_zero_points") || !sign),
        spans(copy_array<Span>(attributes, "spans", attributes.integer("groups", 1))) {
    for (const Span& span : spans) {
      require(
          span.first >= 0 && Range{1, kGroup + 1}.contains(span.count) && span.first <= features - span.count,
          "a group lies outside the features");
    }
    require(spans[0].starts_block, "the first group has no block");
    const Index width = kernels.panel_width, blocks = std::ranges::count_if(spans, &Span::starts_block);
    const auto scales = attributes.array<float>("scales", blocks * filters);
    short_scales = std::ranges::all_of(scales, fits_short);
    const Index scales_size = width * (short_scales ? 2 : 4);
    // So that no vector of weights straddles two cache lines.
    header_size = round_up(scales_size + width * has_zero_points, std::min(2 * width, kCacheLine));
    panel_size = blocks * header_size + std::ssize(spans) * kGroup * bits / 8 * width;
    // Decoding reads every weight once for each token, and would wait for the TLB.
    packed = store.take(checked_product(panels, panel_size), /*huge_pages=*/true);
    std::fill_n(packed.get(), panels * panel_size, 0);

    const Byte* weights = attributes.array<Byte>("weights", features * filters).data();
    const Byte* zero_points = attributes.flag("has_zero_points")
                                  ? attributes.array<Byte>("zero_points", blocks * filters).data()
                                  : nullptr;
    const bool transposed = attributes.flag("transposed");
    Index offset = 0, block = 0;
    for (const Span& span : spans) {
      if (span.starts_block) {
        const Index row = block++ * filters;
        short_scales ? pack_row(&scales[row], offset, shortened)
                     : pack_row(&scales[row], offset, std::identity{});
        if (zero_points)
          pack_row(zero_points + row, offset + scales_size, [&](Byte stored) { return as_unsigned(stored); });
        offset += header_size;
      }
      transposed ? pack_group(span, offset, weights, 1, features)
                 : pack_group(span, offset, weights, filters, 1);
      offset += kGroup * bits / 8 * width;
    }
  }

  std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const override;

  Byte as_unsigned(Byte stored) const { return (stored ^ sign) & ((1 << bits) - 1); }

  // One item for each filter, to `offset` in each panel.
  template <class Item, class Convert>
  void pack_row(const Item* items, Index offset, const Convert& convert) {
    const Index width = kernels.panel_width;
    for (Index panel = 0; panel < panels; ++panel) {
      auto* to = reinterpret_cast<std::decay_t<decltype(convert(Item{}))>*>(panel_at(panel) + offset);
      std::transform(items + panel * width, items + std::min(filters, (panel + 1) * width), to, convert);
    }
  }

  void pack_group(const Span& span, Index offset, const Byte* weights, Index feature_step,
                  Index filter_step) {
    const Index width = kernels.panel_width, bytes = kGroup * bits / 8;
    const Byte flip = sign, mask = (1 << bits) - 1;
    for (Index panel = 0; panel < panels; ++panel) {
      const Index count = std::min(width, filters - panel * width);
      for (Index i = 0; i < span.count; ++i) {
        const Byte* from = weights + (span.first + i) * feature_step + panel * width * filter_step;
        const Index byte = i & (bytes - 1), shift = i < bytes ? 0 : 4;
        Byte* to = panel_at(panel) + offset + byte / kQuad * kQuad * width + byte % kQuad;
        for (Index f = 0; f < count; ++f) to[f * kQuad] |= ((from[f * filter_step] ^ flip) & mask) << shift;
      }
    }
  }

  Byte* panel_at(Index panel) const { return packed.get() + panel * panel_size; }

  const Kernels& kernels;
  const Index features, filters, panels;
  const int bits, sign;
  const bool has_zero_points;  // Unsigned weights always have, if only of 0.
  const std::vector<Span> spans;
  bool short_scales;
  Index header_size, panel_size;
  std::shared_ptr<Byte> packed;
};

// An item quantizes some rows for itself, and multiplies them by some panels.
class BlockFcStep final : public Step {
 public:
  BlockFcStep(const BlockFc& layer, const View& x, int threads)
      : layer_(layer), rows_(x.shape[0]), row_step_(x.strides[0]), row_sets_(divide_up(rows_, kMaxRows)) {
    const Index wanted = threads == 1 ? 1 : divide_up(kItemsPerThread * threads, row_sets_);
    const Index work = checked_product(rows_ / row_sets_, layer.features * layer.filters);
    panel_sets_ = item_count(std::min(wanted, layer.panels), work, kItemWork);
    items = row_sets_ * panel_sets_;
    scratch_size = (std::min<Index>(rows_, kMaxRows) * std::ssize(layer.spans) + kMaxRows) * sizeof(Group);
  }

  void run(Index item, Byte* const* data, Byte* scratch) const override {
    const Range rows = share_in_units(rows_, 2, row_sets_, item / panel_sets_);
    const Range panels = share(layer_.panels, panel_sets_, item % panel_sets_);
    const Index width = layer_.kernels.panel_width, groups = std::ssize(layer_.spans);
    auto* const inputs = reinterpret_cast<Group*>(scratch);
    layer_.kernels.quantize({.x = data[1] + rows.begin * row_step_,
                             .row_step = row_step_,
                             .rows = rows.size(),
                             .spans = layer_.spans.data(),
                             .groups = groups,
                             .weight_zero = layer_.has_zero_points ? 0 : layer_.sign,
                             .out = inputs});
    const auto multiply = layer_.kernels.multiply[layer_.bits == 8][layer_.has_zero_points];
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      multiply({.inputs = inputs,
                .rows = rows.size(),
                .spans = layer_.spans.data(),
                .groups = groups,
                .panel = layer_.panel_at(panel),
                .header_size = layer_.header_size,
                .short_scales = layer_.short_scales,
                .out = reinterpret_cast<float*>(data[0]) + rows.begin * layer_.filters + panel * width,
                .pitch = layer_.filters,
                .filters = std::min(width, layer_.filters - panel * width)});
    }
  }

 private:
  const BlockFc& layer_;
  const Index rows_, row_step_, row_sets_;
  Index panel_sets_;
};

std::unique_ptr<Step> BlockFc::bind(const Operands& operands, const Attributes&, int threads) const {
  require(operands.size() == 2 && operands[1].rank() == 2 && operands[1].shape[1] == features &&
              has_contiguous_rows(operands[1], sizeof(float)),
          "a block fc takes one matrix with contiguous rows of its features");
  require(operands[0].is_dense({operands[1].shape[0], filters}, sizeof(float)),
          "a block fc writes one dense row for each that it reads");
  return std::make_unique<BlockFcStep>(*this, operands[1], threads);
}

std::unique_ptr<Kernel> make_block_fc(const Microkernels& micro, const Attributes& attributes,
                                      WeightStore& store) {
  return std::make_unique<BlockFc>(micro, attributes, store);
}

const Registration kRegistration("block_fc", make_block_fc);

}  // namespace
}  // namespace quantkit::blocks
