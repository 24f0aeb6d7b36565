#include "ops/product.h"

#include "micro/matrix_kernels.h"
#include "ops/scalars.h"

namespace quantkit {
namespace {

constexpr Index kMaxDepth = INT32_MAX / (255 * 255);
// The rows that a product with 16-bit values takes at a time, each with up to four partial sums.
constexpr Index kWideRows = 96;
// A product repays setting up a matrix unit from this many cubes with the side of a block.
constexpr Index kFewestCubes = 16;

Index rows_of(const View& view) { return view.shape[view.rank() - 2]; }

// The stride of an axis that has one element says nothing, so it is taken to be contiguous.
template <class Item>
Grid<Item> steps_of(const View& view) {
  const auto step = [&](Index axis) { return view.shape[axis] > 1 ? view.strides[axis] : view.item_size; };
  return {nullptr, step(view.rank() - 2), step(view.rank() - 1)};
}

// One side of a product, as the planes of bytes that the dot products take.
struct Planes {
  Grid<const Byte> grid;
  Index step, count;

  Grid<const Byte> operator[](Index plane) const {
    return {grid.data + plane * step, grid.row_step, grid.column_step};
  }
};

// Splits a matrix into `scratch` if its items have 16 bits. Its planes lie as it does, by rows or by columns.
Planes planes_of(const Microkernels& micro, Grid<const Byte> matrix, Index item_size, Index rows,
                 Index columns, Byte* scratch) {
  if (item_size == 1) return {matrix, 0, 1};
  const Index size = rows * columns;
  if (matrix.column_step == item_size) {
    micro.split_bytes(matrix, {scratch, columns}, size, rows, columns);
    return {{scratch, columns, 1}, size, 2};
  }
  micro.split_bytes({matrix.data, matrix.column_step}, {scratch, rows}, size, columns, rows);
  return {{scratch, 1, rows}, size, 2};
}

}  // namespace

ProductRule::ProductRule(const Microkernels& micro, const Attributes& attributes)
    : micro(micro),
      x_size(read_size(attributes, "x")),
      y_size(read_size(attributes, "y")),
      function(x_size == sizeof(float) ? micro.float_product : micro.byte_product),
      constants{.x_zero_point = static_cast<std::int32_t>(read_zero_point(attributes, "x")),
                .y_zero_point = static_cast<std::int32_t>(read_zero_point(attributes, "y")),
                .multiplier = attributes.real("x_multiplier"),
                .storing = read_storing(attributes),
                .output_size = read_size(attributes, "output"),
                .clips = attributes.flag("clips")} {
  require((x_size == sizeof(float)) == (y_size == sizeof(float)), "a product cannot mix floats and integers");
}

BlockProduct::BlockProduct(const ProductRule& rule, const View& out, const View& x, const View& y)
    : rule_(rule), whole_(rule.constants) {
  require(out.rank() >= 2 && x.rank() >= 2 && y.rank() >= 2 && rows_of(x) == rows_of(out) &&
              x.shape.back() == rows_of(y) && y.shape.back() == out.shape.back(),
          "the shapes of a product do not match");
  whole_.out = steps_of<Byte>(out);
  whole_.x = steps_of<const Byte>(x);
  whole_.y = steps_of<const Byte>(y);
  whole_.rows = rows_of(x);
  whole_.depth = x.shape.back();
  whole_.columns = out.shape.back();
  const bool real = rule.x_size == sizeof(float);
  whole_.pitch = round_up(checked_product(whole_.depth, real ? sizeof(float) : 1), kCacheLine);
  require(has_contiguous_rows(out, whole_.output_size) && has_contiguous_rows(x, rule.x_size),
          "a product needs contiguous rows of the stated types");
  require(
      y.item_size == rule.y_size && (whole_.y.row_step == y.item_size || whole_.y.column_step == y.item_size),
      "the right side of a product needs contiguous rows or columns of the stated type");
  require(real || whole_.depth <= kMaxDepth, "a product's sums could overflow");
}

Index BlockProduct::scratch_size(Index rows) const {
  if (!rule_.is_wide()) return plain_scratch_size(rows);
  rows = std::min(rows, kWideRows);
  const Index sums = 4 * rows * kProductColumns * sizeof(std::int32_t);
  return sums + 2 * (rows + kProductColumns) * whole_.pitch + plain_scratch_size(rows);
}

Index BlockProduct::plain_scratch_size(Index rows) const {
  const Index lines = kPanelLines + round_up(rows, kMaxBlockRows);
  return checked_sum(checked_product(lines, whole_.pitch), rows * sizeof(std::uint32_t));
}

void BlockProduct::run(Byte* out, const Byte* x, const Byte* y, Index rows, Index columns, Byte* scratch,
                       const float* row_factors) const {
  ProductTask task = whole_;
  task.out.data = out;
  task.x.data = x;
  task.y.data = y;
  task.rows = rows;
  task.columns = columns;
  task.row_factors = row_factors;
  rule_.is_wide() ? run_by_bytes(task, scratch) : run_plain(task, scratch);
}

void BlockProduct::run_plain(ProductTask task, Byte* scratch) const {
  task.panel = scratch;
  task.staged = task.panel + kPanelLines * task.pitch;
  task.row_terms = reinterpret_cast<std::uint32_t*>(task.staged + task.rows * task.pitch);
  const MatrixKernels* const matrix = rule_.x_size == sizeof(float) ? nullptr : rule_.micro.matrix;
  const Index side = matrix ? matrix->rows : 0;
  const bool large = matrix && task.rows * task.columns * task.depth >= kFewestCubes * side * side * side;
  large ? matrix->byte_product(task) : rule_.function(task);
}

// Each byte of `x` meets each byte of `y` in an 8-bit product, with the same byte of its zero point.
void BlockProduct::run_by_bytes(const ProductTask& task, Byte* scratch) const {
  constexpr Index kSumsPitch = kProductColumns * sizeof(std::int32_t);
  const Index most_rows = std::min(task.rows, kWideRows), sums_size = most_rows * kSumsPitch;
  Byte* const x_planes = scratch + 4 * sums_size;
  Byte* const y_planes = x_planes + 2 * most_rows * task.pitch;
  Byte* const rest = y_planes + 2 * kProductColumns * task.pitch;
  const auto from = [](auto grid, Index row, Index column) {
    grid.data += row * grid.row_step + column * grid.column_step;
    return grid;
  };

  const Index row_sets = divide_up(task.rows, kWideRows);
  for (Index set = 0; set < row_sets; ++set) {
    const Range rows = share_in_units(task.rows, kProductRows, row_sets, set);
    const Planes x =
        planes_of(rule_.micro, from(task.x, rows.begin, 0), rule_.x_size, rows.size(), task.depth, x_planes);
    for (Index column = 0; column < task.columns; column += kProductColumns) {
      ProductTask block = task;
      block.out = from(task.out, rows.begin, column);
      block.rows = rows.size();
      block.columns = std::min<Index>(task.columns - column, kProductColumns);
      if (block.row_factors) block.row_factors += rows.begin;
      const Planes y =
          planes_of(rule_.micro, from(task.y, 0, column), rule_.y_size, task.depth, block.columns, y_planes);

      int count = 0;
      for (Index i = 0; i < x.count; ++i) {
        for (Index j = 0; j < y.count; ++j, ++count) {
          ProductTask part = block;
          part.out = {scratch + count * sums_size, kSumsPitch};
          part.x = x[i];
          part.y = y[j];
          part.x_zero_point = task.x_zero_point >> 8 * i & 0xFF;
          part.y_zero_point = task.y_zero_point >> 8 * j & 0xFF;
          part.keeps_sums = true;
          run_plain(part, rest);
        }
      }
      rule_.micro.join_products(block, reinterpret_cast<const std::int32_t*>(scratch),
                                most_rows * kProductColumns, count);
    }
  }
}

}  // namespace quantkit
