// A decoder's attention in floats, over a cache and the new tokens. Keys that are masked are never read.
#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "ops/nest.h"

namespace quantkit {
namespace {

constexpr Index kItemRows = 96;   // The queries that share the cost of transposing the keys.
constexpr Index kRunLength = 64;  // The keys or values that are in L1 together.

struct CausalAttention final : Kernel {
  CausalAttention(const Microkernels& micro, const Attributes& attributes)
      : micro(micro), scale(attributes.real("scale")), masked(attributes.flag("masked")) {}

  std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const override;

  const Microkernels& micro;
  const float scale;
  const bool masked;
};

// The operands. All but the mask are (batch, heads, tokens, size), and the cache is left out if it is empty.
enum Operand { kOut, kQueries, kKeys, kValues, kPastKeys, kPastValues };

// An item is some tokens of one sample, in all the heads that share their keys. A row is one such query.
class CausalAttentionStep final : public Step {
 public:
  CausalAttentionStep(const CausalAttention& kernel, const Operands& operands, Index past)
      : kernel_(kernel),
        views_(operands),
        kv_heads_(operands[kKeys].shape[1]),
        sharing_(operands[kQueries].shape[1] / kv_heads_),
        tokens_(operands[kQueries].shape[2]),
        size_(operands[kQueries].shape[3]),
        past_(past),
        item_tokens_(std::clamp<Index>(kItemRows / sharing_, 1, tokens_)),
        token_sets_(divide_up(tokens_, item_tokens_)),
        line_(round_up(size_ * sizeof(float), kCacheLine)),
        pitch_(round_up(past + tokens_, kCacheLine / sizeof(float))) {
    items = operands[kOut].shape[0] * kv_heads_ * token_sets_;
    const Index rows = item_tokens_ * sharing_;
    scratch_size = checked_sum(checked_product(rows + kRowsAtOnce, pitch_ * sizeof(float)),
                               checked_product(3 * rows + kPanelLines, line_));
  }

  void run(Index index, Byte* const* data, Byte* scratch) const override {
    const Index set = index % token_sets_;
    Item item{.data = data,
              .sample = index / token_sets_ / kv_heads_,
              .head = index / token_sets_ % kv_heads_,
              .tokens = {set * item_tokens_, std::min(tokens_, (set + 1) * item_tokens_)}};
    const Index rows = item.tokens.size() * sharing_;
    const auto take = [&](Index size) { return std::exchange(scratch, scratch + size); };
    item.scores = reinterpret_cast<float*>(take(rows * pitch_ * sizeof(float)));
    item.queries = take(rows * line_);
    item.sums = reinterpret_cast<float*>(take(rows * line_));
    item.scratch = scratch;
    count_keys(item);

    const Index size = size_ * sizeof(float);
    for (Index row = 0; row < rows; ++row)
      std::memcpy(item.queries + row * line_, row_in(item, kQueries, row), size);
    each_run(item, [&](const Run& run) { score(item, run); });
    normalize(item);
    std::fill_n(item.sums, rows * size_, 0.0f);
    each_run(item, [&](const Run& run) { mix(item, run); });
    for (Index row = 0; row < rows; ++row)
      std::memcpy(row_in(item, kOut, row), item.sums + row * size_, size);
  }

 private:
  struct Item {
    Byte* const* data;
    Index sample, head;
    Range tokens;
    Index seen[kItemRows];  // The number of keys that each token sees.
    float *scores, *sums;
    Byte *queries, *scratch;
  };

  // Neighbouring keys that are not masked: their places, the number of the first among all that are seen,
  // and the first of the item's tokens that sees any of them.
  struct Run {
    Range places;
    Index column, token;
  };

  Byte* at(const Item& item, int operand, Index head, Index token) const {
    const auto& strides = views_[operand].strides;
    return item.data[operand] + item.sample * strides[0] + head * strides[1] + token * strides[2];
  }

  Byte* row_in(const Item& item, int operand, Index row) const {
    return at(item, operand, item.head * sharing_ + row % sharing_, item.tokens.begin + row / sharing_);
  }

  // The keys or the values of a run, a row each.
  Grid<const Byte> rows_of(const Item& item, const Run& run, int fresh, int cached) const {
    const Index place = run.places.begin;
    const int operand = place < past_ ? cached : fresh;
    return {at(item, operand, item.head, place < past_ ? place : place - past_), views_[operand].strides[2]};
  }

  // Null if there is none.
  const Byte* mask_of(const Item& item) const {
    return kernel_.masked ? item.data[views_.size() - 1] + item.sample * views_.back().strides[0] : nullptr;
  }

  void count_keys(Item& item) const {
    const Byte* mask = mask_of(item);
    const Index first = past_ + item.tokens.begin;
    Index seen = mask ? first - std::count(mask, mask + first, 0) : first;
    for (Index i = 0; i < item.tokens.size(); ++i) item.seen[i] = seen += !mask || mask[first + i];
  }

  template <class Body>
  void each_run(const Item& item, const Body& body) const {
    const Byte* mask = mask_of(item);
    const Index end = past_ + item.tokens.end;
    for (Index first = 0, column = 0;;) {
      if (mask) first = std::find_if(mask + first, mask + end, std::identity{}) - mask;
      if (first == end) return;
      Index last = std::min(first + kRunLength, first < past_ ? past_ : end);
      if (mask) last = std::find(mask + first, mask + last, 0) - mask;
      body(Run{{first, last}, column, std::max<Index>(first - past_ - item.tokens.begin, 0)});
      column += last - first;
      first = last;
    }
  }

  void score(const Item& item, const Run& run) const {
    const Index row = run.token * sharing_;
    const Grid<const Byte> keys = rows_of(item, run, kKeys, kPastKeys);
    kernel_.micro.float_product({.out = {reinterpret_cast<Byte*>(item.scores + row * pitch_ + run.column),
                                         pitch_ * Index{sizeof(float)}},
                                 .x = {item.queries + row * line_, line_},
                                 .y = {keys.data, sizeof(float), keys.row_step},
                                 .rows = item.tokens.size() * sharing_ - row,
                                 .depth = size_,
                                 .columns = run.places.size(),
                                 .multiplier = kernel_.scale,
                                 .output_size = sizeof(float),
                                 .staged = item.scratch + kPanelLines * line_,
                                 .pitch = line_,
                                 .panel = item.scratch});
  }

  void normalize(const Item& item) const {
    for (Index i = 0; i < item.tokens.size(); ++i) {
      if (item.seen[i] == 0) continue;
      Byte* const rows = reinterpret_cast<Byte*>(item.scores + i * sharing_ * pitch_);
      const Index step = pitch_ * sizeof(float);
      kernel_.micro.softmax.real({.out = {rows, step},
                                  .x = {rows, step},
                                  .rows = sharing_,
                                  .width = item.seen[i],
                                  .constant = 1,
                                  .normalizes = true,
                                  .scratch = reinterpret_cast<float*>(item.scratch)});
    }
  }

  // The tokens that see only part of the run come one at a time, and then all the others together.
  void mix(const Item& item, const Run& run) const {
    const Grid<const Byte> values = rows_of(item, run, kValues, kPastValues);
    for (Index i = run.token, count; i < item.tokens.size(); i += count) {
      const Index depth = std::min(item.seen[i] - run.column, run.places.size());
      count = depth == run.places.size() ? item.tokens.size() - i : 1;
      kernel_.micro.mix({.sums = item.sums + i * sharing_ * size_,
                         .shares = item.scores + i * sharing_ * pitch_ + run.column,
                         .share_pitch = pitch_,
                         .values = values.data,
                         .value_step = values.row_step,
                         .rows = count * sharing_,
                         .depth = depth,
                         .columns = size_});
    }
  }

  const CausalAttention& kernel_;
  const Operands views_;
  const Index kv_heads_, sharing_, tokens_, size_, past_, item_tokens_, token_sets_;
  const Index line_;   // The bytes of a query in the scratch memory.
  const Index pitch_;  // The floats of a row of scores.
};

std::unique_ptr<Step> CausalAttention::bind(const Operands& operands, const Attributes&, int) const {
  const Index floats = std::ssize(operands) - masked;
  require(floats == kPastKeys || floats == kPastValues + 1, "causal attention has the wrong operands");
  for (const View& view : std::span(operands).first(floats)) {
    require(view.rank() == 4 && has_contiguous_rows(view, sizeof(float)),
            "causal attention needs heads of contiguous floats");
  }
  const auto &queries = operands[kQueries].shape, &keys = operands[kKeys].shape;
  const auto holds = [&](int operand, Index tokens) {
    return operand >= floats ||
           operands[operand].shape == std::vector{queries[0], keys[1], tokens, queries[3]};
  };
  const Index past = floats > kPastKeys ? operands[kPastKeys].shape[2] : 0;
  require(operands[kOut].shape == queries && queries[1] % keys[1] == 0 && holds(kKeys, queries[2]) &&
              holds(kValues, queries[2]) && holds(kPastKeys, past) && holds(kPastValues, past),
          "the shapes of causal attention do not match");
  const View& mask = operands.back();
  require(
      !masked || (mask.shape == std::vector{queries[0], past + queries[2]} && has_contiguous_rows(mask, 1)),
      "causal attention needs a mask with a byte for each key");
  return std::make_unique<CausalAttentionStep>(*this, operands, past);
}

std::unique_ptr<Kernel> make_causal_attention(const Microkernels& micro, const Attributes& attributes,
                                              WeightStore&) {
  return std::make_unique<CausalAttention>(micro, attributes);
}

const Registration kRegistration("causal_attention", make_causal_attention);

}  // namespace
}  // namespace quantkit
