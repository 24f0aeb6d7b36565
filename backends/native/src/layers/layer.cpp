#include "layers/layer.h"

#include <cstring>
#include <numeric>
#include <optional>

#include "layers/flips.h"
#include "team.h"

namespace quantkit {
namespace {

// From this many weights on, a layer packs them on all of its threads.
constexpr Index kSharedPacking = 1 << 17;

// Moves as much of each weight to `taken` as the dot product multiplies exactly, and says if any is left.
//
// A weight less its zero point can pass 8 bits. And where neighbouring products are summed in 16 bits, two
// weights of one sign may total only 128. What is left is sparse in trained models.
bool take_exact_part(std::int16_t* __restrict weights, std::int8_t* __restrict taken, Index count,
                     bool pairs_saturate) {
  using Short = std::int16_t;
  const auto within = [](Short value, Short low, Short high) { return std::min(std::max(value, low), high); };
  Short left = 0;
  const auto take = [&](Index i, Short part) {
    taken[i] = static_cast<std::int8_t>(part);
    left |= weights[i] -= part;
  };
  if (!pairs_saturate) {
    for (Index i = 0; i < count; ++i) take(i, within(weights[i], -128, 127));
    return left != 0;
  }
  for (Index i = 0; i < count; i += 2) {
    const Short first = within(weights[i], -128, 127);
    take(i, first);
    take(i + 1,
         within(weights[i + 1], std::max<Short>(-128, -128 - first), std::min<Short>(127, 128 - first)));
  }
  return left != 0;
}

std::uint32_t total_of(const std::int16_t* weights, Index count) {
  return std::accumulate(weights, weights + count, std::uint32_t{0});
}

// With room for reading the last vector whole.
template <class T>
std::vector<T> per_channel(const Attributes& attributes, const std::string& name, Index channels) {
  const auto given = attributes.array<T>(name, channels);
  std::vector<T> values(channels + kCacheLine / sizeof(T));
  std::ranges::copy(given, values.begin());
  return values;
}

Epilogue read_epilogue(const Attributes& attributes) {
  Epilogue epilogue{
      .residual = static_cast<Stored>(attributes.integer("residual", 0, static_cast<int>(Stored::kFloats))),
      .output = static_cast<Stored>(attributes.integer("output", 1, static_cast<int>(Stored::kSums))),
      .clips = attributes.flag("clips"),
      .residual_multiplier = attributes.real("y_multiplier"),
      .residual_zero_point = static_cast<std::int32_t>(attributes.integer("y_zero_point", 0, UINT16_MAX)),
      .zero_point = static_cast<std::int32_t>(attributes.integer("zero_point", 0, UINT16_MAX)),
      .low = attributes.real("low"),
      .high = attributes.real("high")};
  Curve& curve = epilogue.curve;
  curve.terms = static_cast<int>(attributes.integer("gate_terms", 0, Curve::kMaxTerms));
  if (curve.terms > 0) {
    curve.limit = attributes.real("gate_limit");
    std::ranges::copy(attributes.array<float>("gate_coefficients", curve.terms), curve.coefficients);
  }
  const bool straight = curve.terms == 0 || (curve.terms == 1 && curve.limit * curve.coefficients[0] >= 0.5f);
  epilogue.in_registers = epilogue.output <= Stored::kWide && epilogue.residual <= Stored::kBytes && straight;
  return epilogue;
}

}  // namespace

Layer::Layer(const Attributes& attributes)
    : y(Slide::read(attributes, "y")),
      x(Slide::read(attributes, "x")),
      groups(attributes.integer("groups", 1)),
      out_channels(attributes.integer("out_channels", 1)),
      group_inputs(attributes.integer("group_inputs", 1)),
      input_size(attributes.integer("x_size", 1, 2)),
      input_zero_point(static_cast<int>(attributes.integer("x_zero_point", 0, (1 << 8 * input_size) - 1))),
      epilogue(read_epilogue(attributes)),
      planes(static_cast<int>(attributes.integer("planes", 1, kMaxPlanes / input_size))) {
  require(out_channels % groups == 0, "the groups do not divide the output channels");
  require(checked_product(taps(), group_inputs) <= INT32_MAX, "a filter is too large");
  if (attributes.arrays.contains("row_bias")) {
    require(planes == 1 && epilogue.output == Stored::kFloats, "scaled rows go from bytes to floats");
    row_bias = per_channel<float>(attributes, "row_bias", out_channels);
  }
  if (attributes.arrays.contains("upper_bias")) {
    upper_bias = per_channel<std::int32_t>(attributes, "upper_bias", out_channels);
  }
  if (planes == 1) return;
  high_zero_point = static_cast<int>(attributes.integer("high_zero_point", 0, 255));
  sums_fit_int32 = attributes.flag("sums_fit_int32");
  high_bias = per_channel<std::int32_t>(attributes, "high_bias", out_channels);
}

std::vector<std::uint8_t> Layer::padding(Index size) const {
  std::vector<std::uint8_t> bytes;
  for (int plane = 0; plane < planes; ++plane)
    bytes.insert(bytes.end(), size * input_size, zero_point(plane));
  for (Index item = 0; input_size > 1 && item < size; ++item) bytes[2 * item + 1] = input_zero_point >> 8;
  return bytes;
}

Window Layer::place(const Operands& operands, const Attributes& attributes) const {
  require(std::ssize(operands) == 1 + planes + has_residual() + scales_rows(),
          "a layer has the wrong number of operands");
  const Window window = Window::place(y, x, operands, attributes, groups * group_inputs, out_channels,
                                      size_of(epilogue.output), input_size);
  require(!has_residual() || operands[2].is_dense(operands[0].shape, size_of(epilogue.residual)),
          "a residual must match the output");
  require(planes == 1 || operands.back().is_dense(operands[1].shape, 1), "the planes of an input must match");
  require(!scales_rows() || operands.back().is_dense({window.output_pixels()}, sizeof(float)),
          "each row needs one factor");
  return window;
}

Weights::Weights(const Layer& layer, const Attributes& attributes)
    : bias(attributes.array<std::int32_t>("bias", layer.out_channels)),
      multipliers(attributes.array<float>("multipliers", layer.out_channels)),
      taps_(layer.taps()),
      inputs_(layer.group_inputs),
      sign_bit_(attributes.flag("signed_weights") ? 0x80 : 0),
      values_(attributes.array<std::uint8_t>("weights", layer.out_channels * taps_ * inputs_)),
      zero_points_(attributes.array<std::int32_t>("weight_zero_points", layer.out_channels)) {
  if (layer.has_gate()) {
    gains = attributes.array<float>("gains", layer.out_channels);
    shifts = attributes.array<float>("shifts", layer.out_channels);
  }
  for (const Index zero_point : zero_points_) {
    require(Range{0, 256}.contains(zero_point + sign_bit_), "a weight's zero point is out of range");
  }
}

void Weights::centered(Index channel, std::int16_t* row, std::span<const Index> places) const {
  const std::uint8_t* const values = values_.data() + channel * taps_ * inputs_;
  const std::uint8_t sign_bit = sign_bit_;
  const auto zero_point = static_cast<std::int16_t>(zero_points_[channel] + sign_bit);
  const Index taps = taps_, inputs = inputs_;
  for (Index tap = 0; tap < taps; ++tap) {
    std::int16_t* __restrict const to = row + (places.empty() ? tap * inputs : places[tap]);
    if (taps == 1) {
      std::copy_n(values, inputs, to);
    } else {
      _Pragma("GCC unroll 8") for (Index input = 0; input < inputs; ++input) to[input] =
          values[input * taps + tap];
    }
    for (Index i = 0; i < inputs; ++i) to[i] = static_cast<std::int16_t>((to[i] ^ sign_bit) - zero_point);
  }
}

std::vector<Range> split_channels(Index first, Index count, const DotKernels& dot) {
  std::vector<Range> ranges;
  for (Index begin = 0; begin < count;) {
    // Full panels store whole cache lines, but a wide tile cut down to one vector would wait for its loads.
    const bool leaves_one = dot.vectors > 2 && divide_up(count - begin, dot.lanes) == dot.vectors + 1;
    const Index end = std::min(count, begin + (dot.vectors - leaves_one) * dot.lanes);
    ranges.push_back({first + begin, first + end});
    begin = end;
  }
  return ranges;
}

PackedPanel::PackedPanel(const Layer& layer, Range channels, Index quads, const DotKernels& dot,
                         WeightStore& store)
    : channels(channels),
      vectors(divide_up(channels.size(), dot.lanes)),
      width_(vectors * dot.lanes),
      header_lines_(layer.has_gate() ? 4 : 2),
      quads_(quads),
      memory_(store.take(size())) {}

void PackedPanel::pack(const Layer& layer, const Weights& weights, std::span<std::int16_t> rows, Index taps,
                       const DotKernels& dot, bool allow_flips) {
  const Index depth = quads_ * kQuad;
  if (channels.size() < width_) std::memset(memory_.get(), 0, size());
  std::optional<Flips> flips;
  if (allow_flips && dot.pairs_saturate) flips.emplace(rows, depth, dot.lanes).sort_quads(offsets_, flips_);

  std::vector<std::int8_t> taken(channels.size() * depth);
  bool any_left = false;
  for (Index lane = 0; lane < channels.size(); ++lane) {
    std::int16_t* row = &rows[lane * depth];
    // The input's zero point moves into the bias. That may wrap, and the finished sum wraps back.
    std::uint32_t bias_change = total_of(row, depth) * (dot.input_offset - layer.input_zero_point);
    if (flips) bias_change -= 255u * flips->negate(lane, row);
    const bool left = take_exact_part(row, &taken[lane * depth], depth, dot.pairs_saturate);
    if (flips && left) bias_change -= 255u * flips->negate(lane, row);  // Extras meet the plain input.
    any_left |= left;
    pack_constants(layer, weights, lane, bias_change);
  }
  if (flips_.empty()) offsets_ = std::vector<std::int32_t>();
  pack_words(taken.data());
  if (any_left) pack_extras(rows, taps, dot.pairs_saturate);
}

void PackedPanel::pack_pairs(const Layer& layer, const Weights& weights, std::span<const std::int16_t> rows) {
  const Index depth = quads_ * 2;
  const int offset = layer.input_size > 1 ? kWideOffset : 0;
  if (channels.size() < width_) std::memset(memory_.get(), 0, size());
  for (Index lane = 0; lane < channels.size(); ++lane) {
    pack_constants(layer, weights, lane,
                   total_of(&rows[lane * depth], depth) * (offset - layer.input_zero_point));
  }
  pack_words(rows.data());
}

PackedPanel PackedPanel::split(Index taps, WeightStore& store) const {
  const Index depth = quads_ * kQuad;
  const std::int8_t* const packed = panel().weights;
  std::vector<std::int16_t> rows(channels.size() * depth);
  for (Index quad = 0; quad < quads_; ++quad) {
    for (Index lane = 0; lane < channels.size(); ++lane) {
      std::copy_n(packed + (quad * width_ + lane) * kQuad, kQuad, &rows[lane * depth + quad * kQuad]);
    }
  }
  std::vector<std::int8_t> taken(rows.size());
  const bool any_left = take_exact_part(rows.data(), taken.data(), std::ssize(rows), true);
  PackedPanel copy = *this;
  copy.memory_ = store.take(size());
  std::memcpy(copy.memory_.get(), memory_.get(), size());
  copy.pack_words(taken.data());
  if (any_left) copy.pack_extras(rows, taps, true);
  return copy;
}

// Each line of the memory is one kind of constant or one quad, for all channels.
void PackedPanel::pack_constants(const Layer& layer, const Weights& weights, Index lane,
                                 std::uint32_t bias_change) {
  const auto put = [&](Index line, auto value) {
    std::memcpy(memory_.get() + (line * width_ + lane) * kQuad, &value, kQuad);
  };
  const Index channel = channels.begin + lane;
  put(0, weights.bias[channel] + bias_change);
  put(1, weights.multipliers[channel]);
  if (layer.has_gate()) {
    put(2, weights.gains[channel]);
    put(3, weights.shifts[channel]);
  }
}

void PackedPanel::pack_words(const void* rows) {
  const Index line = width_ * kQuad, lanes = channels.size();
  const std::int32_t* const offsets = offsets_.empty() ? nullptr : offsets_.data();
  constexpr Index kBlock = kCacheLine / kQuad;  // Transposing by blocks keeps both sides in cache.
  for (Index first = 0; first < quads_; first += kBlock) {
    for (Index lane = 0; lane < lanes; ++lane) {
      const std::uint8_t* from = static_cast<const std::uint8_t*>(rows) + lane * quads_ * kQuad;
      std::uint8_t* to = memory_.get() + header_lines_ * line + lane * kQuad;
      _Pragma("GCC unroll 8") for (Index quad = first, end = std::min(first + kBlock, quads_); quad < end;
                                   ++quad) {
        std::memcpy(to + quad * line, from + (offsets ? offsets[quad] : quad * kQuad), kQuad);
      }
    }
  }
}

void PackedPanel::pack_extras(std::span<std::int16_t> rows, Index taps, bool pairs_saturate) {
  const auto weights_at = [&](Index lane, Index quad) { return &rows[(lane * quads_ + quad) * kQuad]; };
  std::vector<std::uint64_t> left(quads_);
  for (Index lane = 0; lane < channels.size(); ++lane) {
    for (Index quad = 0; quad < quads_; ++quad) {
      std::uint64_t four;
      std::memcpy(&four, weights_at(lane, quad), sizeof four);
      left[quad] |= four;
    }
  }
  for (Index quad = 0; quad < quads_; ++quad) {
    if (quad % (quads_ / taps) == 0) extras_before_tap_.push_back(static_cast<std::int32_t>(extras()));
    for (bool more = left[quad] != 0; more;) {
      extra_weights_.resize((extras() + 1) * width_ * kQuad);
      std::int8_t* taken = &extra_weights_[extras() * width_ * kQuad];
      extra_quads_.push_back(static_cast<std::int32_t>(quad));
      more = false;
      for (Index lane = 0; lane < channels.size(); ++lane) {
        more |= take_exact_part(weights_at(lane, quad), taken + lane * kQuad, kQuad, pairs_saturate);
      }
    }
  }
  extras_before_tap_.push_back(static_cast<std::int32_t>(extras()));
}

Panel PackedPanel::panel() const {
  const std::uint8_t* words = memory_.get();
  const Index line = width_ * kQuad;
  return {reinterpret_cast<const std::int32_t*>(words),
          reinterpret_cast<const float*>(words + line),
          reinterpret_cast<const float*>(words + 2 * line),
          reinterpret_cast<const float*>(words + 3 * line),
          reinterpret_cast<const std::int8_t*>(words + header_lines_ * line),
          extra_weights_.data(),
          extra_quads_.data(),
          extra_quads_.empty() ? nullptr : extras_before_tap_.data(),
          static_cast<int>(extras()),
          static_cast<int>(channels.size()),
          offsets_.empty() ? nullptr : offsets_.data(),
          flips_.data(),
          quads_ - std::ssize(flips_) / (line / vectors)};
}

void PackedPanel::prefetch_lists() const {
  for (const auto list : {std::as_bytes(std::span(offsets_)), std::as_bytes(std::span(flips_))}) {
    for (std::size_t at = 0; at < list.size(); at += kCacheLine) __builtin_prefetch(&list[at], 0, 2);
  }
}

std::vector<PackedPanel> pack_panels(const Layer& layer, const Attributes& attributes, const Packing& packing,
                                     const DotKernels& dot, WeightStore& store) {
  require(layer.input_size == 1, "only a depthwise conv takes 16 bits whole");
  const Index depth = packing.depth, taps = packing.taps;
  const Weights weights(layer, attributes);
  std::vector<PackedPanel> panels;
  const Index group_outputs = layer.out_channels / layer.groups;
  for (Index group = 0; group < layer.groups; ++group) {
    for (const Range channels : split_channels(group * group_outputs, group_outputs, dot)) {
      panels.emplace_back(layer, channels, depth / kQuad, dot, store);
    }
  }
  const bool large = depth * layer.out_channels >= kSharedPacking && attributes.numbers.contains("threads");
  Team team(large ? static_cast<int>(attributes.integer("threads", 1, kMaxThreads)) : 1);
  team.for_each(std::ssize(panels), [&](Index index, int) {
    PackedPanel& packed = panels[index];
    const Range channels = packed.channels;
    std::vector<std::int16_t> rows(channels.size() * depth);
    for (Index lane = 0; lane < channels.size(); ++lane) {
      weights.centered(channels.begin + lane, &rows[lane * depth], packing.places);
    }
    packed.pack(layer, weights, rows, taps, dot, /*allow_flips=*/taps == 1);
    if (packing.arrange) packing.arrange(packed.weights(), depth / kQuad / dot.lanes, packed.vectors);
  });
  return panels;
}

}  // namespace quantkit
