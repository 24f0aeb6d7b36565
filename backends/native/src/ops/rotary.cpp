// Rotary embeddings, and the sines and cosines of their angles. Both are too little work for wide vectors.
#include <algorithm>
#include <numbers>

#include "ops/nest.h"

namespace quantkit {
namespace {

constexpr Index kItemWork = 1 << 13;  // In elements.

// A step that calls `body(index, data)` for each of `count` things, which have `work` elements each.
template <class Body>
std::unique_ptr<Step> step_over(Index count, Index work, Body body) {
  struct Loop final : Step {
    Loop(Index count, Body body) : count(count), body(std::move(body)) {}

    void run(Index item, Byte* const* data, Byte*) const override {
      const Range part = share(count, items, item);
      for (Index index = part.begin; index < part.end; ++index) body(index, data);
    }

    const Index count;
    const Body body;
  };
  auto step = std::make_unique<Loop>(count, std::move(body));
  step->items = item_count(count, checked_product(count, work), kItemWork);
  return step;
}

// Of the angle plus `lead` half turns. docs/numerics.md gives the rule.
float sine(double angle, double lead) {
  constexpr double kTaylor[] = {-1 / 1307674368000.0, 1 / 6227020800.0, -1 / 39916800.0, 1 / 362880.0,
                                -1 / 5040.0,          1 / 120.0,        -1 / 6.0,        1};
  if (!(std::abs(angle) <= 0x1p31)) return NAN;
  const Index half_turns = std::llrint(angle / std::numbers::pi + lead);
  const double rest = angle - (half_turns - lead) * std::numbers::pi;
  double sum = 0;
  for (const double term : kTaylor) sum = sum * (rest * rest) + term;
  return static_cast<float>(sum * (half_turns % 2 ? -rest : rest));
}

struct Sinusoid final : Kernel {
  explicit Sinusoid(const Attributes& attributes) : lead(attributes.flag("cosine") ? 0.5 : 0) {}

  std::unique_ptr<Step> bind(const Operands& operands, const Attributes&, int) const override {
    require(operands.size() == 2 && operands[0].rank() == 1, "a sinusoid takes one list of angles");
    for (const View& view : operands) {
      require(view.is_dense(operands[0].shape, sizeof(float)), "a sinusoid needs dense floats");
    }
    return step_over(operands[0].shape[0], 1, [this](Index index, Byte* const* data) {
      reinterpret_cast<float*>(data[0])[index] = sine(reinterpret_cast<const float*>(data[1])[index], lead);
    });
  }

  const double lead;
};

template <bool Interleaved>
void turn(float* __restrict out, const float* x, const float* cosines, const float* sines, Index pairs) {
  for (Index pair = 0; pair < pairs; ++pair) {
    const Index a = Interleaved ? 2 * pair : pair, b = a + (Interleaved ? 1 : pairs);
    out[a] = x[a] * cosines[pair] - x[b] * sines[pair];
    out[b] = x[a] * sines[pair] + x[b] * cosines[pair];
  }
}

struct Rotary final : Kernel {
  explicit Rotary(const Attributes& attributes)
      : heads(attributes.integer("heads", 1)),
        function(attributes.flag("interleaved") ? turn<true> : turn<false>) {}

  std::unique_ptr<Step> bind(const Operands& operands, const Attributes&, int) const override {
    require(operands.size() == 4, "a rotary embedding takes tokens, cosines and sines");
    for (const View& view : operands) {
      require(view.rank() == 3 && has_contiguous_rows(view, sizeof(float)) &&
                  std::equal(view.shape.begin(), view.shape.end() - 1, operands[0].shape.begin()),
              "a rotary embedding needs a contiguous row for each token");
    }
    const Index width = operands[0].shape[2], size = width / heads, pairs = operands[2].shape[2];
    require(operands[1].shape[2] == width && operands[3].shape[2] == pairs && size * heads == width &&
                2 * pairs <= size,
            "the angles of a rotary embedding do not fit its heads");
    const Nest tokens(operands, 2);
    return step_over(tokens.turns(), width, [=, this](Index token, Byte* const* data) {
      const Offsets offsets = tokens.offsets(token);
      const auto row = [&](int operand) {
        return reinterpret_cast<float*>(data[operand] + offsets[operand]);
      };
      for (Index at = 0; at < width; at += size) {
        function(row(0) + at, row(1) + at, row(2), row(3), pairs);
        std::copy(row(1) + at + 2 * pairs, row(1) + at + size, row(0) + at + 2 * pairs);
      }
    });
  }

  const Index heads;
  decltype(&turn<true>) const function;
};

template <class Made>
std::unique_ptr<Kernel> make(const Microkernels&, const Attributes& attributes, WeightStore&) {
  return std::make_unique<Made>(attributes);
}

const Registration kRegistrations[] = {{"rotary", make<Rotary>}, {"sinusoid", make<Sinusoid>}};

}  // namespace
}  // namespace quantkit
