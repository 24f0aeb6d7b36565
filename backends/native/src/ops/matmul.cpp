// Products of two activations, over the last two axes of views such as attention's heads.
#include <algorithm>

#include "ops/nest.h"
#include "ops/scalars.h"

namespace quantkit {
namespace {

constexpr Index kStagedBytes = 192 << 10;  // These rows of `x` stay in the L2 cache while `y` passes by.
constexpr Index kItemWork = 1 << 19;       // In multiplications.
constexpr Index kMaxDepth = INT32_MAX / (255 * 255);

struct MatMul final : Kernel {
  MatMul(const Microkernels& micro, const Attributes& attributes)
      : real_inputs(attributes.flag("real_inputs")),
        function(real_inputs ? micro.float_product : micro.byte_product),
        constants{.x_zero_point = static_cast<std::int32_t>(attributes.integer("x_zero_point", 0, 255)),
                  .y_zero_point = static_cast<std::int32_t>(attributes.integer("y_zero_point", 0, 255)),
                  .multiplier = attributes.real("x_multiplier"),
                  .storing = read_storing(attributes),
                  .clips = attributes.flag("clips"),
                  .real_output = attributes.flag("real_output")} {}

  std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const override;

  const bool real_inputs;
  void (*const function)(const ProductTask&);
  const ProductTask constants;
};

// The stride of an axis that has one element says nothing, so it is taken to be contiguous.
template <class Item>
Grid<Item> steps_of(const View& view) {
  const auto step = [&](Index axis) { return view.shape[axis] > 1 ? view.strides[axis] : view.item_size; };
  return {nullptr, step(view.rank() - 2), step(view.rank() - 1)};
}

class MatMulStep final : public Step {
 public:
  MatMulStep(const MatMul& kernel, const Operands& operands, int threads)
      : kernel_(kernel), batch_(operands, operands[0].rank() - 2), whole_(kernel.constants) {
    const View& x = operands[1];
    whole_.out = steps_of<Byte>(operands[0]);
    whole_.x = steps_of<const Byte>(x);
    whole_.y = steps_of<const Byte>(operands[2]);
    whole_.rows = x.shape[x.rank() - 2];
    whole_.depth = x.shape.back();
    whole_.columns = operands[0].shape.back();
    whole_.pitch = round_up(whole_.depth * x.item_size, kCacheLine);
    require(whole_.y.row_step == x.item_size || whole_.y.column_step == x.item_size,
            "the right side of a product needs contiguous rows or columns");

    const Index tiles = divide_up(whole_.rows, kProductRows),
                panels = divide_up(whole_.columns, kProductColumns);
    const Index outputs = checked_product(batch_.turns(), checked_product(whole_.rows, whole_.columns));
    const Index work = checked_product(outputs, whole_.pitch);
    // Matrices are cut only to fit the cache, or if there are too few of them to go round.
    const Index wanted =
        divide_up(item_count(threads == 1 ? 1 : 2 * threads, work, kItemWork), batch_.turns());
    column_sets_ = std::min(panels, wanted);
    row_sets_ =
        std::max(divide_up(wanted, column_sets_), divide_up(whole_.rows * whole_.pitch, kStagedBytes));
    row_sets_ = std::min(row_sets_, tiles);
    blocks_ = batch_.turns() * row_sets_ * column_sets_;
    items = item_count(blocks_, work, kItemWork);

    const Index most_rows = divide_up(tiles, row_sets_) * kProductRows;
    staged_at_ = checked_product(whole_.pitch, kProductColumns);
    terms_at_ = checked_sum(staged_at_, most_rows * whole_.pitch);
    scratch_size = terms_at_ + most_rows * sizeof(std::uint32_t);
  }

  void run(Index item, Byte* const* data, Byte* scratch) const override {
    ProductTask task = whole_;
    task.panel = scratch;
    task.staged = scratch + staged_at_;
    task.row_terms = reinterpret_cast<std::uint32_t*>(scratch + terms_at_);
    const Range blocks = share(blocks_, items, item);
    for (Index block = blocks.begin; block < blocks.end; ++block) {
      const Range columns = cut(whole_.columns, kProductColumns, column_sets_, block % column_sets_);
      const Range rows = cut(whole_.rows, kProductRows, row_sets_, block / column_sets_ % row_sets_);
      const Offsets offsets = batch_.offsets(block / column_sets_ / row_sets_);
      task.rows = rows.size();
      task.columns = columns.size();
      task.out.data =
          data[0] + (offsets[0] + rows.begin * task.out.row_step + columns.begin * task.out.column_step);
      task.x.data = data[1] + (offsets[1] + rows.begin * task.x.row_step);
      task.y.data = data[2] + (offsets[2] + columns.begin * task.y.column_step);
      kernel_.function(task);
    }
  }

 private:
  // Like `share`, but only between multiples of `unit`.
  static Range cut(Index total, Index unit, Index parts, Index index) {
    const Range units = share(divide_up(total, unit), parts, index);
    return {units.begin * unit, std::min(units.end * unit, total)};
  }

  const MatMul& kernel_;
  const Nest batch_;
  ProductTask whole_;
  Index row_sets_, column_sets_, blocks_;
  Index staged_at_, terms_at_;  // The layout of the scratch memory, which starts with the panel.
};

std::unique_ptr<Step> MatMul::bind(const Operands& operands, const Attributes&, int threads) const {
  require(operands.size() == 3, "a product takes two inputs");
  const View &out = operands[0], &x = operands[1], &y = operands[2];
  const Index last = out.rank() - 1, item_size = real_inputs ? sizeof(float) : 1;
  require(last > 0 && x.rank() == out.rank() && y.rank() == out.rank() &&
              x.shape[last - 1] == out.shape[last - 1] && x.shape[last] == y.shape[last - 1] &&
              y.shape[last] == out.shape[last],
          "the shapes of a product do not match");
  require(has_contiguous_rows(out, output_item_size(constants.real_output)) &&
              has_contiguous_rows(x, item_size) && y.item_size == item_size,
          "a product needs contiguous rows of the stated types");
  require(real_inputs || x.shape[last] <= kMaxDepth, "a product's sums could overflow");
  return std::make_unique<MatMulStep>(*this, operands, threads);
}

std::unique_ptr<Kernel> make_matmul(const Microkernels& micro, const Attributes& attributes, WeightStore&) {
  return std::make_unique<MatMul>(micro, attributes);
}

const Registration kRegistration("matmul", make_matmul);

}  // namespace
}  // namespace quantkit
