// Conv and fc on a matrix unit.
#include "caches.h"
#include "layers/cells.h"
#include "layers/gathering.h"
#include "layers/wide.h"
#include "micro/matrix_kernels.h"

namespace quantkit {
namespace {

// A share of this many multiplications takes a microsecond or two, which repays handing it out.
constexpr Index kItemWork = 1 << 21;
// Finishing an output takes as long as this many multiplications, and so does fetching a weight from memory.
constexpr Index kEpilogueWork = 128, kStreamingWork = 64;
// A chunk copies the cells that its last window reaches, and so does the next. This many times as many are
// its own.
constexpr Index kChunkReaches = 4;
// The panels that pass through the unit without a pause.
constexpr Index kPanelsAtOnce = 16;

DotKernels beside(const MatrixKernels& matrix, DotKernels dot) {
  dot.input_offset = 0;  // Unlike some dot products, the units take unsigned inputs as they are.
  dot.copy_loosely = matrix.copy_loosely;
  return dot;
}

class MatrixConv final : public Kernel {
 public:
  MatrixConv(const Microkernels& micro, Layer given, Cells layout, const Attributes& attributes,
             WeightStore& store)
      : matrix(*micro.matrix),
        dot(beside(matrix, micro.dot)),
        layer(std::move(given)),
        cells(std::move(layout)),
        depth(cells.steps() * dot.lanes * kQuad),
        panels(pack_panels(layer, attributes, {depth, 1, cells.places, matrix.arrange}, dot, store)) {}

  std::unique_ptr<Step> bind(const Operands&, const Attributes&, int threads) const override;

  const MatrixKernels& matrix;
  const DotKernels dot;
  const Layer layer;
  const Cells cells;
  const Index depth;
  const std::vector<PackedPanel> panels;
};

// An item is one chunk of pixels against one set of panels.
class MatrixConvStep final : public Step {
 public:
  MatrixConvStep(const MatrixConv& conv, const Window& window, Index threads)
      : conv_(conv),
        window_(window),
        grid_(conv.cells.grid(window)),
        gathering_(conv.dot, conv.layer, grid_, conv.cells.pitch),
        offsets_(conv.cells.offsets(grid_)),
        pixels_(window.output_pixels()),
        in_place_(count_in_place()) {
    divide_work(threads);
    const Index block = conv.matrix.rows, most = divide_up(divide_up(pixels_, block), chunks_) * block;
    const Index last = pixels_ - in_place_, copied = in_place_ > 0 ? last : most_cells(most);
    require(std::max(most, copied) <= INT32_MAX, "an image is too large");
    rows_size_ = round_up(std::max(most, in_place_ > 0 ? last : 0) * sizeof(std::int32_t), kCacheLine);
    plane_size_ = round_up(checked_product(copied + block, conv.cells.pitch) + kCopySlack, kCacheLine);
    scratch_size = rows_size_ + conv.layer.planes * plane_size_ + Passes::scratch_size(conv.layer, conv.dot);
  }

  void run(Index item, std::uint8_t* const* data, std::uint8_t* scratch) const override {
    const Layer& layer = conv_.layer;
    const Range pixels = pixels_of(item / panel_sets_);
    const Range panels = share(std::ssize(conv_.panels), panel_sets_, item % panel_sets_);
    const Index panels_per_group = std::ssize(conv_.panels) / layer.groups;
    const bool copies = pixels.end > in_place_;

    PanelTask tasks[kPanelsAtOnce];
    MatrixTask task{.all = {.pitch = copies ? conv_.cells.pitch : layer.groups * layer.group_inputs,
                            .steps = std::ssize(offsets_),
                            .rows = copies ? INT32_MAX : in_place_ - pixels.begin},
                    .offsets = offsets_.data(),
                    .rows = list_rows(pixels, reinterpret_cast<std::int32_t*>(scratch)),
                    .pixels = pixels.size(),
                    .panels = tasks};
    const std::uint8_t* planes[kMaxPlanes] = {};
    conv_.matrix.acquire();
    for (Index index = panels.begin; index < panels.end; index += task.panel_count) {
      const Index group = index / panels_per_group;
      for (int plane = 0; plane < layer.planes; ++plane) {
        std::uint8_t* const cells = scratch + rows_size_ + plane * plane_size_;
        if (!copies) {
          planes[plane] =
              layer.input(data, plane) + pixels.begin * task.all.pitch + group * layer.group_inputs;
        } else if (index == panels.begin || index % panels_per_group == 0) {
          gathering_.gather(data, plane, group, cells_of(pixels), cells);
          planes[plane] = cells;
        }
      }
      const PackedPanel* const packed = &conv_.panels[index];
      const Index most = std::min({layer.planes == 1 ? kPanelsAtOnce : 1, panels.end - index,
                                   (group + 1) * panels_per_group - index});
      Index& count = task.panel_count;
      for (count = 0; count < most && packed[count].channels.size() == packed->channels.size(); ++count) {
        tasks[count] = {packed[count].panel(),
                        layer.destination(data, pixels.begin, packed[count].channels.begin), layer.epilogue};
      }
      task.all.input = planes[0];
      task.prefetch = packed->end_address();
      task.prefetch_size = packed->size();
      if (layer.planes == 1) {
        conv_.matrix.conv[packed->vectors - 1](task);
      } else {
        run_by_bytes(task, *packed, planes, scratch + rows_size_ + kMaxPlanes * plane_size_);
      }
    }
    conv_.matrix.release();
  }

 private:
  using Passes = BytePasses<PanelTask>;

  void run_by_bytes(const MatrixTask& whole, const PackedPanel& packed, const std::uint8_t* const* planes,
                    std::uint8_t* scratch) const {
    Passes passes(conv_.layer, conv_.dot, packed, whole.panels[0], scratch);
    MatrixTask task = whole;
    task.prefetch_size /= kMaxPlanes * divide_up(whole.pixels, Passes::kRows);
    for (Index first = 0; first < whole.pixels; first += Passes::kRows) {
      task.rows = whole.rows + first;
      task.pixels = std::min(whole.pixels - first, Passes::kRows);
      passes.run(first, task.pixels, [&](const PanelTask& partial, int plane) {
        task.all.input = planes[plane];
        task.panels = &partial;
        conv_.matrix.conv[packed.vectors - 1](task);
        task.prefetch += task.prefetch_size;
      });
    }
  }

  // The first pixels, whose input is read where it lies. Whole vectors of the others would reach past its
  // end.
  Index count_in_place() const {
    const Layer& layer = conv_.layer;
    const Index block = conv_.matrix.rows, excess = conv_.depth - layer.group_inputs;
    if (!conv_.cells.in_place || !window_.y.is_identity() || !window_.x.is_identity() || pixels_ < block)
      return 0;
    if (excess == 0) return pixels_;
    return std::max<Index>(0, pixels_ - divide_up(excess, layer.groups * layer.group_inputs)) / block * block;
  }

  Range pixels_of(Index chunk) const {
    if (chunk == chunks_) return {in_place_, pixels_};
    return share_in_units(in_place_ > 0 ? in_place_ : pixels_, conv_.matrix.rows, chunks_, chunk);
  }

  Index cell_of(Index pixel) const {
    const Index line = pixel / window_.x.out;
    return (line / window_.y.out * grid_.y.out + line % window_.y.out) * grid_.x.out + pixel % window_.x.out;
  }

  Range cells_of(Range pixels) const {
    return {cell_of(pixels.begin), cell_of(pixels.end - 1) + 1 + conv_.cells.reach(grid_)};
  }

  // The most that `cells_of` gives for so many pixels, wherever they start.
  Index most_cells(Index pixels) const {
    const Index lines = divide_up(pixels - 1, window_.x.out);
    const Index images = std::min(divide_up(lines, window_.y.out), window_.images - 1);
    const Index skipped = checked_sum(checked_product(lines, grid_.x.out - window_.x.out),
                                      checked_product(images * (grid_.y.out - window_.y.out), grid_.x.out));
    return checked_sum(checked_sum(pixels, skipped), conv_.cells.reach(grid_));
  }

  const std::int32_t* list_rows(Range pixels, std::int32_t* rows) const {
    const Index first = cell_of(pixels.begin),
                width = conv_.cells.reach(grid_) == 0 ? pixels_ : window_.x.out;
    for (Index pixel = pixels.begin; pixel < pixels.end;) {
      const Index count = std::min(width - pixel % width, pixels.end - pixel);
      std::iota(rows + pixel - pixels.begin, rows + pixel - pixels.begin + count,
                static_cast<std::int32_t>(cell_of(pixel) - first));
      pixel += count;
    }
    return rows;
  }

  void divide_work(Index threads) {
    const Layer& layer = conv_.layer;
    const Index weights = conv_.depth * layer.out_channels, panels = std::ssize(conv_.panels);
    const Index work = checked_product(std::max(pixels_, kStreamingWork),
                                       (conv_.depth + kEpilogueWork) * layer.out_channels);
    const Index sharers = std::clamp<Index>(work / (kItemWork / layer.planes), 1, threads);
    const Index block = conv_.matrix.rows, blocks = divide_up(in_place_ > 0 ? in_place_ : pixels_, block);

    // A chunk's input stays in cache while the weights pass by. If they are small, so can its output.
    const bool small = weights <= caches().level2 / 4;
    const Index pixel_size = layer.planes * conv_.cells.pitch + (small ? layer.out_channels : 0);
    const Index most = std::max(caches().level2 / 3 / pixel_size, kChunkReaches * conv_.cells.reach(grid_));
    chunks_ = divide_up(blocks, std::max<Index>(1, most / block));

    // Threads split the pixels, as in the layers before and after, unless the weights are far larger. More
    // items than that would lose more at their starts than they gain in balance.
    const bool by_pixels =
        pixels_ > weights / (2 * (conv_.cells.pitch + layer.out_channels)) || panels < sharers;
    if (by_pixels || chunks_ > sharers) chunks_ = std::min(round_up(chunks_, sharers), blocks);
    panel_sets_ = std::min(panels, divide_up(sharers, chunks_));
    items = (chunks_ + (0 < in_place_ && in_place_ < pixels_)) * panel_sets_;
  }

  const MatrixConv& conv_;
  const Window window_, grid_;
  const Gathering gathering_;
  const std::vector<Index> offsets_;
  const Index pixels_, in_place_;
  Index chunks_, panel_sets_;
  Index rows_size_, plane_size_;  // The scratch memory starts with each pixel's row, and each plane's cells.
};

std::unique_ptr<Step> MatrixConv::bind(const Operands& operands, const Attributes& attributes,
                                       int threads) const {
  return std::make_unique<MatrixConvStep>(*this, layer.place(operands, attributes), threads);
}

}  // namespace

std::unique_ptr<Kernel> make_matrix_conv(const Microkernels& micro, const Attributes& attributes,
                                         WeightStore& store) {
  Layer layer(attributes);
  const Weights checked(layer, attributes);  // Before anything loops over the taps.
  Cells cells = Cells::best(layer, micro.dot.lanes * kQuad, micro.matrix->speedup);
  if (!cells.beat_dot_products()) return nullptr;
  return std::make_unique<MatrixConv>(micro, std::move(layer), std::move(cells), attributes, store);
}

}  // namespace quantkit
