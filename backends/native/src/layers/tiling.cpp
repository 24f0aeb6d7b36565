#include "layers/tiling.h"

#include <map>

namespace quantkit {
namespace {

struct Position {
  std::int32_t image, y, x;
};

// The interior is one region, and each row or column of the border is another. The corners are dealt round
// like the sails of a pinwheel, which keeps the four sides equally long.
std::vector<std::vector<Position>> regions_of(const Window& window) {
  const Range rows = window.y.interior(), columns = window.x.interior();
  std::vector<std::vector<Position>> regions(1);
  std::map<Index, std::vector<Position>> borders;
  regions[0].reserve(window.images * rows.size() * columns.size());
  for (std::int32_t image = 0; image < window.images; ++image) {
    for (std::int32_t y = 0; y < window.y.out; ++y) {
      for (std::int32_t x = 0; x < window.x.out; ++x) {
        const bool in_row = !rows.contains(y), in_column = !columns.contains(x);
        const bool joins_row = in_row && (!in_column || (y < rows.begin) == (x < columns.begin));
        (joins_row ? borders[y] : in_column ? borders[-1 - x] : regions[0]).push_back({image, y, x});
      }
    }
  }
  for (auto& [line, positions] : borders) regions.push_back(std::move(positions));
  return regions;
}

// For each tap, a bit for each of the positions that finds padding there.
void find_padding(const Window& window, std::span<const Position> positions,
                  std::vector<std::uint32_t>& masks) {
  masks.assign(window.y.kernel * window.x.kernel, 0);
  for (std::size_t row = 0; row < positions.size(); ++row) {
    const Range ys = window.y.taps(positions[row].y), xs = window.x.taps(positions[row].x);
    if (ys.size() * xs.size() == std::ssize(masks)) continue;
    for (Index y = 0; y < window.y.kernel; ++y) {
      for (Index x = 0; x < window.x.kernel; ++x) {
        if (!ys.contains(y) || !xs.contains(x)) masks[y * window.x.kernel + x] |= 1u << row;
      }
    }
  }
}

void add_spans(const Window& window, Tiling::Options options, const std::vector<std::uint32_t>& masks,
               int rows, std::vector<Span>& spans) {
  for (std::int32_t tap = 0; tap < std::ssize(masks); ++tap) {
    if (options.skip_padding && masks[tap] == (1u << rows) - 1) continue;
    const Index y = tap / window.x.kernel, x = tap % window.x.kernel;
    if (options.join_taps && window.x.dilation == 1 && x > 0 && masks[tap] == masks[tap - 1]) {
      ++spans.back().end_tap;
    } else {
      const Index offset = y * window.y.dilation * window.x.size + x * window.x.dilation;
      spans.push_back({tap, tap + 1, static_cast<std::int32_t>(offset), masks[tap]});
    }
  }
}

// Tiles number pixels in 32 bits, those of the padding included.
void require_small_indices(const Window& window) {
  const auto reach = [](const Axis& axis) {
    return checked_sum(checked_sum(axis.size + axis.before, axis.span()), axis.out * axis.stride);
  };
  const auto longest = [](const Axis& axis) { return std::max({axis.size, axis.out, axis.before}); };
  const Index image = checked_product(longest(window.y), longest(window.x));
  const Index margin = checked_product(reach(window.y), window.x.size) + reach(window.x);
  require(checked_sum(checked_product(window.images, image), margin) <= INT32_MAX,
          "there are too many pixels for one step; use a smaller batch or image");
}

}  // namespace

Tiling::Tiling(const Window& window, Options options) {
  require_small_indices(window);
  std::map<std::vector<std::uint32_t>, Range> known[kMaxRows];
  std::vector<std::uint32_t> masks;
  for (const std::vector<Position>& region : regions_of(window)) {
    const Index count = divide_up(std::ssize(region), options.rows);
    for (Index index = 0, first = 0; index < count; ++index) {
      const int rows = static_cast<int>(divide_up(std::ssize(region) - first, count - index));
      const auto positions = std::span(region).subspan(first, rows);
      first += rows;

      find_padding(window, positions, masks);
      const auto [pattern, is_new] = known[rows - 1].try_emplace(masks);
      if (is_new) {
        pattern->second.begin = std::ssize(spans);
        add_spans(window, options, masks, rows, spans);
        pattern->second.end = std::ssize(spans);
      }
      Tile& tile = tiles.emplace_back();
      tile.rows = rows;
      tile.first_span = static_cast<std::int32_t>(pattern->second.begin);
      tile.end_span = static_cast<std::int32_t>(pattern->second.end);
      for (int row = 0; row < rows; ++row) {
        const auto [image, y, x] = positions[row];
        const Index corner = (image * window.y.size + window.y.start(y)) * window.x.size + window.x.start(x);
        tile.corners[row] = static_cast<std::int32_t>(corner);
        tile.pixels[row] = static_cast<std::int32_t>((image * window.y.out + y) * window.x.out + x);
      }
    }
  }
  std::ranges::sort(tiles, {}, [](const Tile& tile) { return tile.pixels[0]; });
  tiles.shrink_to_fit();
}

Index Tiling::taps_of(Range range) const {
  Index taps = 0;
  for (const Tile& tile : std::span(tiles).subspan(range.begin, range.size())) {
    for (Index span = tile.first_span; span < tile.end_span; ++span) {
      taps += spans[span].end_tap - spans[span].first_tap;
    }
  }
  return taps;
}

}  // namespace quantkit
