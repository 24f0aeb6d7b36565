// Elementwise ops on operands of one shape and any strides. A stride of 0 broadcasts, and operands in
// different layouts make the op a layout change as well.
#include <algorithm>
#include <array>
#include <cstring>

#include "ops/scalars.h"

namespace quantkit {
namespace {

constexpr Index kBlock = 512;  // The elements that one call of a microkernel takes.
constexpr Index kBlockBytes = kBlock * sizeof(float);
constexpr Index kItemWork = 1 << 14;  // In elements.

struct Map final : Kernel {
  Map(const Microkernels& micro, MapRow* row, std::vector<Index> item_sizes, Scalars scalars)
      : micro(micro), row(row), item_sizes(std::move(item_sizes)), scalars(scalars) {}

  std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const override;

  const Microkernels& micro;
  MapRow* row;
  std::vector<Index> item_sizes;  // The output's, and then each input's.
  Scalars scalars;
};

struct Loop {
  Index size = 1;
  std::array<Index, kMaxOperands> strides{};
};

// As few loops as cover the operands, in the order of the output's memory, the innermost first.
std::vector<Loop> loops_over(const Operands& operands) {
  std::vector<Loop> axes, loops;
  for (Index axis = 0; axis < operands[0].rank(); ++axis) {
    Loop loop{operands[0].shape[axis]};
    for (std::size_t i = 0; i < operands.size(); ++i) loop.strides[i] = operands[i].strides[axis];
    const auto outer = [&](const Loop& other) { return other.strides[0] > loop.strides[0]; };
    if (loop.size > 1) axes.insert(std::ranges::find_if(axes, outer), loop);
  }
  for (const Loop& axis : axes) {
    bool continues = !loops.empty();
    for (int i = 0; continues && i < kMaxOperands; ++i) {
      continues = axis.strides[i] == checked_product(loops.back().strides[i], loops.back().size);
    }
    if (continues) {
      loops.back().size = checked_product(loops.back().size, axis.size);
    } else {
      loops.push_back(axis);
    }
  }
  if (loops.empty()) loops.emplace_back();
  return loops;
}

template <int Size>
void copy_items(const std::uint8_t* from, Index from_step, std::uint8_t* to, Index to_step, Index count) {
  _Pragma("GCC unroll 4") for (Index i = 0; i < count; ++i) {
    std::memcpy(to + i * to_step, from + i * from_step, Size);
  }
}

class MapStep final : public Step {
 public:
  MapStep(const Map& map, const Operands& operands, bool checks_finite)
      : map_(map), checks_finite_(checks_finite), outer_(loops_over(operands)) {
    // Vectors need a long run. Where the output's is short, like the three channels of a photo, take the
    // next.
    const bool short_run = outer_.size() > 1 && outer_[0].size < 16 && outer_[1].size > 2 * outer_[0].size;
    if (short_run) {
      planes_ = outer_[0];
      outer_.erase(outer_.begin());
    }
    inner_ = outer_[0];
    outer_.erase(outer_.begin());
    weaves_ =
        planes_.size == 3 && map.item_sizes[0] == 1 && planes_.strides[0] == 1 && inner_.strides[0] == 3;

    blocks_per_run_ = blocks_ = divide_up(inner_.size, kBlock);
    for (const Loop& loop : outer_) blocks_ = checked_product(blocks_, loop.size);
    const Index elements = checked_product(blocks_ / blocks_per_run_, inner_.size * planes_.size);
    items = std::clamp<Index>(elements / kItemWork, 1, std::min<Index>(blocks_, 1 << 16));
    scratch_size = kMaxOperands * kBlockBytes;
  }

  void run(Index item, std::uint8_t* const* data, std::uint8_t* scratch) const override {
    const Range blocks = share(blocks_, items, item);
    Staged staged[kMaxOperands];
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      const Index first = block % blocks_per_run_ * kBlock, count = std::min(kBlock, inner_.size - first);
      std::array<Index, kMaxOperands> offsets{};
      advance(offsets, inner_, first);
      Index rest = block / blocks_per_run_;
      for (const Loop& loop : outer_) {
        advance(offsets, loop, rest % loop.size);
        rest /= loop.size;
      }
      std::uint8_t* const pixels = data[0] + offsets[0];
      for (Index plane = 0; plane < planes_.size; ++plane, advance(offsets, planes_, 1)) {
        const void* inputs[kMaxOperands];
        for (std::size_t i = 1; i < map_.item_sizes.size(); ++i) {
          inputs[i - 1] = contiguous(i, data[i] + offsets[i], count, scratch + i * kBlockBytes, staged[i]);
        }
        if (checks_finite_ && !map_.micro.all_finite(static_cast<const float*>(inputs[0]), count))
          throw NotFinite();
        if (weaves_) {
          map_.row(map_.scalars, inputs, scratch + plane * kBlock, count);
        } else if (inner_.strides[0] == map_.item_sizes[0]) {
          map_.row(map_.scalars, inputs, data[0] + offsets[0], count);
        } else {
          map_.row(map_.scalars, inputs, scratch, count);
          copier(0)(scratch, map_.item_sizes[0], data[0] + offsets[0], inner_.strides[0], count);
        }
      }
      if (weaves_) map_.micro.weave_three(scratch, kBlock, pixels, count);
    }
  }

 private:
  // What an operand's scratch block holds, so that a broadcast value is spread out only once.
  struct Staged {
    const std::uint8_t* source = nullptr;
    Index count = 0;
  };

  static void advance(std::array<Index, kMaxOperands>& offsets, const Loop& loop, Index steps) {
    for (int i = 0; i < kMaxOperands; ++i) offsets[i] += loop.strides[i] * steps;
  }

  decltype(&copy_items<1>) copier(Index operand) const {
    return map_.item_sizes[operand] == 1 ? copy_items<1> : copy_items<4>;
  }

  const std::uint8_t* contiguous(Index operand, const std::uint8_t* source, Index count, std::uint8_t* block,
                                 Staged& staged) const {
    const Index stride = inner_.strides[operand], item_size = map_.item_sizes[operand];
    if (stride == item_size) return source;
    if (staged.source != source || staged.count < count) {
      copier(operand)(source, stride, block, item_size, count);
      staged = {source, count};
    }
    return block;
  }

  const Map& map_;
  const bool checks_finite_;  // The first input, while it is in cache anyway.
  std::vector<Loop> outer_;
  Loop inner_, planes_;
  bool weaves_;
  Index blocks_, blocks_per_run_;
};

std::unique_ptr<Step> Map::bind(const Operands& operands, const Attributes& attributes, int) const {
  require(operands.size() == item_sizes.size(), "an elementwise op has the wrong number of operands");
  for (std::size_t i = 0; i < operands.size(); ++i) {
    require(operands[i].shape == operands[0].shape && operands[i].item_size == item_sizes[i],
            "the operands of an elementwise op do not match");
  }
  const bool checks_finite = item_sizes[1] == sizeof(float) && attributes.numbers.contains("check_finite");
  return std::make_unique<MapStep>(*this, operands, checks_finite);
}

std::unique_ptr<Kernel> map(const Microkernels& micro, MapRow* row, std::vector<Index> item_sizes,
                            Scalars scalars = {}) {
  return std::make_unique<Map>(micro, row, std::move(item_sizes), scalars);
}

std::unique_ptr<Kernel> make_add(const Microkernels& micro, const Attributes& attributes, WeightStore&) {
  Scalars scalars = read_rescaling(attributes);
  scalars.y_zero_point = attributes.real("y_zero_point");
  scalars.y_multiplier = attributes.real("y_multiplier");
  if (attributes.flag("real_output")) return map(micro, micro.add_to_real, {4, 1, 1}, scalars);
  return map(micro, micro.add, {1, 1, 1}, scalars);
}

std::unique_ptr<Kernel> make_requantize(const Microkernels& micro, const Attributes& attributes,
                                        WeightStore&) {
  return map(micro, micro.requantize, {1, 1}, read_rescaling(attributes));
}

// These three take the scale and the zero point as operands, so per-axis encodings are only a broadcast.
std::unique_ptr<Kernel> make_quantize(const Microkernels& micro, const Attributes&, WeightStore&) {
  return map(micro, micro.quantize, {1, 4, 4, 4});
}

std::unique_ptr<Kernel> make_dequantize(const Microkernels& micro, const Attributes&, WeightStore&) {
  return map(micro, micro.dequantize, {4, 1, 4, 4});
}

std::unique_ptr<Kernel> make_compare(const Microkernels& micro, const Attributes& attributes, WeightStore&) {
  return map(micro, micro.compare, {1, 1, 4, 4, 4}, with_bits({}, attributes.integer("outcomes", 0, 15)));
}

std::unique_ptr<Kernel> make_copy(const Microkernels& micro, const Attributes& attributes, WeightStore&) {
  if (attributes.flag("words")) return map(micro, micro.copy_words, {4, 4});
  return map(micro, micro.copy_bytes, {1, 1}, with_bits({}, attributes.integer("flip", 0, 255)));
}

const Registration kRegistrations[] = {{"add", make_add},           {"requantize", make_requantize},
                                       {"quantize", make_quantize}, {"dequantize", make_dequantize},
                                       {"compare", make_compare},   {"copy", make_copy}};

}  // namespace
}  // namespace quantkit
