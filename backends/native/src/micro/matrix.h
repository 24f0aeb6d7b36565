// Dense conv and fc on a matrix unit. Beside what micro/vectors.h lists, its Isa has kTileRows, kBlockRows,
// the functions of those names in MatrixKernels, and a class MatrixUnit<Vectors> with:
//   multiply(sums, block, work)   reads each step's input at `work.offset(step)`, calls `work.turn()`
//                                 `turns(steps)` times, and once `work.handover()`: by then the sums of the
//                                 block before are stored, and none of this block's yet
//   flush()                       stores the last block's
//
// The unit and the vector registers work side by side: while one block is multiplied, the sums of the block
// before it are finished, a few pixels after each step.
#pragma once

#include "micro/conv.h"
#include "micro/matmul.h"
#include "micro/matrix_kernels.h"

namespace quantkit {

// The sums of some pixels, from one block.
template <class Isa, int Vectors>
struct BlockSums {
  const PanelTask* panel = nullptr;
  const typename Isa::Ints (*values)[Vectors] = nullptr;
  Index first_row = 0, pixel = 0, end = 0;
};

// Finishes pixels of bytes, with the panel's constants in registers.
template <class Isa, int Vectors, bool Adds>
class ByteFinisher {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Words = typename Lanes<Isa>::Words;

 public:
  QK_INLINE explicit ByteFinisher(const MatrixTask& whole) : whole_(whole), task_(*whole.panels) {}

  QK_INLINE void start(const BlockSums<Isa, Vectors>& sums) {
    const PanelTask& task = *sums.panel;
    const Index offset = sums.pixel * task.destination.channels_per_pixel;
    task_.destination.output = task.destination.output + offset;
    if (Adds) task_.destination.residual = task.destination.residual + offset;
    task_.panel.gains = task.panel.gains, task_.panel.shifts = task.panel.shifts;
    row_ = whole_.rows + sums.pixel;
    end_ = whole_.rows + sums.end;
    origin_ = reinterpret_cast<std::uintptr_t>(sums.values) - sums.first_row * sizeof *sums.values;
    QK_UNROLL for (int v = 0; v < Vectors; ++v) {
      bias_[v] = load<Isa, Words>(task.panel.bias + v * Isa::kLanes);
      multipliers_[v] = load<Isa, Floats>(task.panel.multipliers + v * Isa::kLanes);
    }
  }

  QK_INLINE void finish(Index most) {
    static constexpr Index kHere = 0, kAhead = 16;
    Destination& destination = task_.destination;
    for (; row_ != end_; ++row_) {
      const auto* const sums = reinterpret_cast<const Words*>(origin_ + *row_ * sizeof(Ints[Vectors]));
      Values<Isa, 1, Vectors> values;
      QK_UNROLL for (int v = 0; v < Vectors; ++v) {
        values.at[0][v] = __builtin_convertvector(Ints(sums[v] + bias_[v]), Floats) * multipliers_[v];
      }
      if (Adds) values.template add_integers<std::uint8_t>(task_, &kHere);
      if (!Adds && task_.epilogue.curve.terms > 0) values.gate_linearly(task_.panel, task_.epilogue.curve);
      if (task_.epilogue.clips) [[unlikely]]
        values.clip(task_.epilogue);
      values.template round<std::uint8_t>(task_, &kHere);
      destination.output += destination.channels_per_pixel;
      if (Adds) destination.residual += destination.channels_per_pixel;
      const auto next = reinterpret_cast<std::uintptr_t>(destination.output);
      __builtin_prefetch(reinterpret_cast<const void*>(next + kAhead * destination.channels_per_pixel));
      if (--most == 0) return void(++row_);
    }
  }

 private:
  const MatrixTask& whole_;
  PanelTask task_;
  const std::int32_t *row_ = nullptr, *end_ = nullptr;
  std::uintptr_t origin_ = 0;  // Where the sums of row 0 would be.
  Words bias_[Vectors] = {};
  Floats multipliers_[Vectors] = {};
};

// Finishes pixels in any way, with any extra weights.
template <class Isa, int Vectors>
class AnyFinisher {
  using Ints = typename Isa::Ints;
  using Words = typename Lanes<Isa>::Words;

 public:
  QK_INLINE explicit AnyFinisher(const MatrixTask& whole) : whole_(whole) {}

  QK_INLINE void start(const BlockSums<Isa, Vectors>& sums) { sums_ = sums, due_ = 0; }

  QK_INLINE void finish(Index most) {
    for (due_ += most; due_ >= 2 && sums_.pixel < sums_.end; due_ -= 2) finish_pair();
  }

 private:
  // A float residual has left the caches while the weights passed through them.
  QK_INLINE static void prefetch_next_panel(const Destination& destination, const Index (&offsets)[2]) {
    const auto floats = reinterpret_cast<std::uintptr_t>(destination.residual);
    TileShape<Isa, 2, Vectors>::each([&](int row, int v) QK_INLINED {
      const std::uintptr_t at = floats + offsets[row] * sizeof(float) + (Vectors + v) * sizeof(Ints);
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    });
  }

  // An odd last pixel is its own partner.
  [[gnu::noinline]] void finish_pair() {
    const PanelTask& task = *sums_.panel;
    const Panel& panel = task.panel;
    const Index upper = sums_.pixel, lower = smaller(upper + 1, sums_.end - 1);
    const Index step = task.destination.channels_per_pixel, offsets[] = {upper * step, lower * step};
    const Index rows[] = {whole_.rows[upper], whole_.rows[lower]};
    sums_.pixel += 2;
    if (task.epilogue.residual == Stored::kFloats) prefetch_next_panel(task.destination, offsets);
    ConvTile<Isa, 2, Vectors> tile(panel);
    tile.each([&](int row, int v) QK_INLINED {
      tile.sums[row][v] =
          Ints(Words(tile.sums[row][v]) + Words(sums_.values[rows[row] - sums_.first_row][v]));
    });
    for (int extra = 0; extra < panel.extras; ++extra) {
      const Index quad = panel.extra_quads[extra];
      QK_UNROLL for (int row = 0; row < 2; ++row) tile.inputs[row] =
          whole_.all.input + rows[row] * whole_.all.pitch;
      tile.multiply_quad(whole_.offsets[quad / Isa::kLanes] + quad % Isa::kLanes * kQuad,
                         panel.extra_weights + extra * tile.kQuadBytes);
    }
    if (task.epilogue.output >= Stored::kSums) return tile.store(task, offsets);
    Values<Isa, 2, Vectors>(tile.sums, panel).finish(task, offsets);
  }

  const MatrixTask& whole_;
  BlockSums<Isa, Vectors> sums_;
  Index due_ = 0;
};

// What the vector registers do at an even pace while the unit multiplies.
template <class Isa, int Vectors, class Finisher>
class SideWork {
 public:
  QK_INLINE SideWork(const MatrixTask& task, Index turns)
      : finisher_(task),
        offsets_(task.offsets),
        pixels_(up(Isa::kBlockRows, turns)),
        fetch_size_(up(task.prefetch_size, up(task.pixels, Isa::kBlockRows) * turns * kLine) * kLine),
        fetched_(task.prefetch),
        wanted_(task.prefetch) {}

  QK_INLINE Index offset(Index step) const { return offsets_[step]; }

  QK_INLINE void prefetch(Index size) { wanted_ += size; }

  // The next sums to finish, once they are stored.
  QK_INLINE void expect(const BlockSums<Isa, Vectors>& sums) { next_ = sums; }

  QK_INLINE void turn() {
    if (fetched_ < wanted_) {
      const std::uintptr_t end = fetched_ + fetch_size_;
      do __builtin_prefetch(reinterpret_cast<const void*>(fetched_), 0, 2);
      while ((fetched_ += kLine) != end);
    }
    finisher_.finish(pixels_);
  }

  QK_INLINE void handover() {
    finisher_.finish(Isa::kBlockRows);
    if (next_.panel) finisher_.start(next_);
    next_.panel = nullptr;
  }

 private:
  static constexpr Index kLine = 64;

  QK_INLINE static Index up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }

  Finisher finisher_;
  BlockSums<Isa, Vectors> next_;
  const Index* const offsets_;
  const Index pixels_, fetch_size_;  // In a turn.
  std::uintptr_t fetched_, wanted_;
};

template <class Isa, int Vectors, class Finisher>
void run_blocks(const MatrixTask& task) {
  typename Isa::Ints sums[2][Isa::kBlockRows][Vectors];
  typename Isa::template MatrixUnit<Vectors> unit;
  SideWork<Isa, Vectors, Finisher> work(task, unit.turns(task.all.steps));
  MatrixBlock block = task.all;
  int buffer = 0;
  for (const PanelTask *panel = task.panels, *last = panel + task.panel_count; panel != last; ++panel) {
    block.weights = panel->panel.weights;
    work.prefetch(task.prefetch_size);
    for (Index pixel = 0, end; pixel < task.pixels; pixel = end, buffer ^= 1) {
      const Index top = task.rows[pixel];
      end = smaller(pixel + Isa::kBlockRows, task.pixels);
      while (task.rows[end - 1] - top >= Isa::kBlockRows) --end;
      block.rows = ((task.rows[end - 1] - top) & -Isa::kTileRows) + Isa::kTileRows;
      const Index first_row = smaller(top, task.all.rows - block.rows);  // Rather than read past the end.
      block.input = task.all.input + first_row * block.pitch;
      unit.multiply(sums[buffer], block, work);
      work.expect({panel, sums[buffer], first_row, pixel, end});
    }
  }
  unit.flush();
  for (int left = 0; left < 2; ++left) work.handover();
}

template <class Isa, int Vectors>
void conv_blocks(const MatrixTask& task) {
  const Epilogue& epilogue = task.panels->epilogue;
  bool plain = epilogue.in_registers && epilogue.output == Stored::kBytes &&
               !(epilogue.curve.terms > 0 && task.panels->destination.residual);
  for (Index index = 0; index < task.panel_count; ++index) plain &= task.panels[index].panel.extras == 0;
  if (!plain) return run_blocks<Isa, Vectors, AnyFinisher<Isa, Vectors>>(task);
  if (task.panels->destination.residual)
    return run_blocks<Isa, Vectors, ByteFinisher<Isa, Vectors, true>>(task);
  run_blocks<Isa, Vectors, ByteFinisher<Isa, Vectors, false>>(task);
}

// Cells have runs of whole vectors, as a rule.
template <class Isa>
void copy_cells(const Runs& given) {
  using L = Lanes<Isa>;
  if (given.size <= kCopySlack) return copy_loosely<Isa>(given);
  const Runs r = given;
  for (Index run = 0; run < r.runs; ++run) {
    const std::uint8_t* from = r.from + run * r.from_run_step;
    std::uint8_t* to = r.to + run * r.to_run_step;
    for (Index row = 0; row < r.rows; ++row, from += r.from_row_step, to += r.to_row_step) {
      for (Index at = 0; at < r.size; at += L::kSize) {
        L::store_some(L::load_some(from + at, r.size - at, typename Isa::Ints{}), to + at, r.size - at);
      }
    }
  }
}

// One block, again and again, from L1.
template <class Isa>
Index spin_unit(Index rounds) {
  using Ints = typename Isa::Ints;
  constexpr Index kSteps = 8, kWidth = 2;
  const Ints input[Isa::kBlockRows][kSteps] = {}, weights[kSteps][Isa::kLanes][kWidth] = {};
  Ints sums[Isa::kBlockRows][kWidth];
  const MatrixBlock block{reinterpret_cast<const std::uint8_t*>(input), sizeof input[0], kSteps,
                          reinterpret_cast<const std::int8_t*>(weights), Isa::kBlockRows};
  typename Isa::template MatrixUnit<kWidth> unit;
  NoSideWork<Isa> none;
  Isa::acquire();
  for (Index round = 0; round < rounds / kSteps; ++round) {
    unit.multiply(sums, block, none);
    asm volatile("" ::"r"(sums), "r"(input), "r"(weights) : "memory");  // Or the compiler drops the work.
  }
  unit.flush();
  Isa::release();
  return rounds / kSteps * Isa::kBlockRows * sizeof weights;
}

template <class Isa>
constexpr MatrixKernels matrix_kernels() {
  static_assert(Isa::kTileRows <= kMaxBlockRows && Isa::kInputOffset == 0);
  return {Isa::kBlockRows,
          Isa::kSpeedup,
          Isa::acquire,
          Isa::release,
          Isa::arrange,
          copy_cells<Isa>,
          {conv_blocks<Isa, 1>, conv_blocks<Isa, 2>, conv_blocks<Isa, 3>, conv_blocks<Isa, 4>},
          Product<Isa, Byte>::run,
          spin_unit<Isa>};
}

}  // namespace quantkit
