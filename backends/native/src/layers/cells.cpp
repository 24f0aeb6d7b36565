#include "layers/cells.h"

namespace quantkit {
namespace {

// Beyond these, the cells along the edges could outnumber the outputs.
constexpr Index kMostDilationY = 2, kMostDilationX = 16;
// In dot products: copying a run, copying a vector, loading one across two cache lines, and a vector of sums
// on its way out of the unit.
constexpr double kRunCost = 4, kVectorCost = 10, kStraddlingCost = 0.25, kSumsCost = 3;
// More for each vector: an activation, which runs at half its speed beside the unit, and partial sums, for
// which the unit pauses.
constexpr double kGateCost = 5, kWideCost = 4;

}  // namespace

Cells::Fold::Fold(Slide slide, bool whole)
    : cell(whole ? slide : Slide{std::min(slide.stride, slide.span()), slide.stride, 1}) {
  for (Index tap = 0; tap < slide.kernel; ++tap) {
    const Index position = tap * slide.dilation;
    taps.emplace_back(whole ? 0 : position / slide.stride, whole ? tap : position % slide.stride);
  }
  reach = taps.back().first + 1;
}

Cells::Cells(const Layer& layer, Index line, int speedup, bool whole_y, bool whole_x)
    : y_(layer.y, whole_y), x_(layer.x, whole_x), line_(line) {
  const Index channels = layer.group_inputs;
  const auto each_tap = [&](const auto& visit) {
    for (const auto& [y, row] : y_.taps) {
      for (const auto& [x, column] : x_.taps) visit(y, x, (row * x_.cell.kernel + column) * channels);
    }
  };
  each_tap([&](Index y, Index x, Index start) {
    for (Index at = start / line; at * line < start + channels; ++at) steps_.push_back({y, x, at});
  });
  std::ranges::sort(steps_);
  steps_.erase(std::unique(steps_.begin(), steps_.end()), steps_.end());
  each_tap([&](Index y, Index x, Index start) {
    const auto step = std::lower_bound(steps_.begin(), steps_.end(), Step{y, x, start / line});
    places.push_back((step - steps_.begin()) * line + start % line);
  });
  const Index size = y_.cell.kernel * x_.cell.kernel * channels;
  pitch = round_up(size, line);
  if (pitch % (4 * kCacheLine) == 0) pitch += kCacheLine;  // So that rows spread over L1's sets.

  const Index lanes = line / kQuad, vectors = divide_up(layer.out_channels / layer.groups, lanes);
  const auto copying = [&](Slide y, Slide x) {
    const Index joined = layer.groups == 1 && x.dilation == 1 ? x.kernel : 1;
    return y.kernel * x.kernel / joined * (kRunCost + kVectorCost * joined * channels / line);
  };
  const double straddling = channels % line == 0 ? 0 : kStraddlingCost * steps() * vectors;
  const double copy = copying(y_.cell, x_.cell) + kVectorCost * (round_up(size, line) - size) / line;
  in_place = layer.taps() == 1 && layer.y.stride == 1 && layer.x.stride == 1 && straddling < copy;
  const double sums = kSumsCost + kGateCost * layer.has_gate() + kWideCost * (layer.planes - 1);
  cost_ = (in_place ? straddling : copy) + vectors * (sums + 1.0 * steps() * lanes / speedup);
  // A tile of one vector waits for its loads.
  dot_cost_ = (channels % kQuad ? copying(layer.y, layer.x) : 0) +
              std::max<double>(vectors, 1.5) * divide_up(layer.taps() * channels, kQuad);
}

Cells Cells::best(const Layer& layer, Index line, int speedup) {
  Cells best(layer, line, speedup, true, true);
  for (const bool whole_x : {true, false}) {
    if (!whole_x && layer.x.dilation > kMostDilationX) continue;
    Cells other(layer, line, speedup, layer.y.dilation > kMostDilationY, whole_x);
    if (other.cost_ < best.cost_) best = std::move(other);
  }
  return best;
}

Window Cells::grid(const Window& window) const {
  const auto along = [](const Axis& axis, const Fold& fold) {
    return Axis{fold.cell, axis.size, axis.out + fold.reach - 1, axis.before};
  };
  return {window.images, along(window.y, y_), along(window.x, x_)};
}

std::vector<Index> Cells::offsets(const Window& grid) const {
  std::vector<Index> found;
  for (const Step& step : steps_) {
    found.push_back(checked_product(step.y * grid.x.out + step.x, pitch) + step.vector * line_);
  }
  return found;
}

}  // namespace quantkit
