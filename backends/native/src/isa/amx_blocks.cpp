// Weights in blocks on AMX, for many rows. A product of tiles is one group deep, and is stored at once.
//
// A load from a tile that was just stored would stall, so each stage is scaled while the next is multiplied.
#include "isa/amx.h"
#include "micro/blocks.h"

namespace quantkit::amx {
namespace {

using blocks::Group, blocks::kGroup, blocks::PanelTask;

struct TileMultiplier : blocks::Multiplier<Isa> {
  template <int Bits, bool ZeroPoints>
  static void multiply(const PanelTask& given) {
    if (given.rows < kLeastRows) return Multiplier::multiply<Bits, ZeroPoints>(given);
    const PanelTask task = given;
    Floats totals[blocks::kMaxRows][kVectors] = {};
    Chunk chunks[2];
    Sums sums[2];
    Stage before{};
    const Byte* packed = task.panel;
    Block block{};
    configure_tiles<kGroup>();
    for (Index first = 0, turn = 0; first < task.groups; first += kChunk) {
      Chunk& chunk = chunks[first / kChunk % 2];
      const Index groups = smaller(kChunk, task.groups - first);
      for (Index group = 0; group < groups; ++group) {
        if (task.spans[first + group].starts_block) block = read_header<ZeroPoints>(task, packed);
        unpack(Weights<Bits>(packed), block, chunk, group);
      }
      for (Index row = 0; row < task.rows; row += kTileRows) {
        const Stage stage{&chunk, groups, task.inputs + first * task.rows + row, &sums[turn++ % 2],
                          totals + row};
        overlap<ZeroPoints>(stage, before, task.rows);
        before = stage;
      }
    }
    overlap<ZeroPoints>({}, before, task.rows);
    release_tiles();
    store(task, totals);
  }

 private:
  static constexpr int kTileRows = Isa::kTileRows, kLeastRows = 8;
  static constexpr int kChunk = 2, kSlice = kTileRows / kChunk;

  // Some groups of a panel, with signed weights.
  struct Chunk {
    Ints weights[kChunk][kVectors][kQuads];
    Block blocks[kChunk];
  };

  using Sums = Ints[kChunk][kVectors][kTileRows];

  // A chunk times a tile's rows.
  struct Stage {
    const Chunk* chunk;
    Index groups;
    const Group* inputs;
    Sums* sums;
    Floats (*totals)[kVectors];
  };

  template <int Bits>
  QK_INLINE static void unpack(const Weights<Bits>& weights, const Block& block, Chunk& chunk, Index group) {
    constexpr Byte kMiddle = 1 << (Bits - 1);
    QK_UNROLL for (int v = 0; v < kVectors; ++v) {
      QK_UNROLL for (int i = 0; i < kQuads; ++i) {
        chunk.weights[group][v][i] = Ints(VectorOf<Byte, kSize>(weights.quads[0][i][v]) - kMiddle);
      }
      chunk.blocks[group].scales[v] = block.scales[v];
      chunk.blocks[group].zero_points[v] = block.zero_points[v] - kMiddle;
    }
  }

  template <bool ZeroPoints, int Step = 0>
  QK_INLINE static void overlap(const Stage& stage, const Stage& before, Index rows) {
    constexpr int kLeft = Step % 2 * 2, kRight = kLeft + 1, kInputs = 4 + Step % 2;
    if (Step < stage.groups) {
      load_tile<kInputs>(stage.inputs[Step * rows].values, sizeof(Group));
      load_tile<6>(stage.chunk->weights[Step][0], kSize);
      zero_tile<kLeft>();
      multiply_signed_tiles<kLeft, kInputs, 6>();
      load_tile<7>(stage.chunk->weights[Step][1], kSize);
      zero_tile<kRight>();
      multiply_signed_tiles<kRight, kInputs, 7>();
    }
    if (before.groups > 0) scale<ZeroPoints>(before, Step * kSlice, rows);
    if (Step < stage.groups) {
      store_tile<kLeft>((*stage.sums)[Step][0], kSize);
      store_tile<kRight>((*stage.sums)[Step][1], kSize);
    }
    if constexpr (Step + 1 < kChunk) overlap<ZeroPoints, Step + 1>(stage, before, rows);
  }

  // Adds a slice of a stage's rows to their totals.
  template <bool ZeroPoints>
  QK_INLINE static void scale(const Stage& stage, int first, Index rows) {
    Floats totals[kSlice][kVectors];
    const auto each = [&](const auto& body) QK_INLINED {
      QK_UNROLL for (int row = 0; row < kSlice; ++row) {
        QK_UNROLL for (int v = 0; v < kVectors; ++v) body(totals[row][v], first + row, v);
      }
    };
    each([&](Floats& total, int row, int v) QK_INLINED { total = stage.totals[row][v]; });
    for (Index group = 0; group < stage.groups; ++group) {
      const Block block = stage.chunk->blocks[group];
      each([&](Floats& total, int row, int v) QK_INLINED {
        accumulate<ZeroPoints>(total, (*stage.sums)[group][v][row], stage.inputs[group * rows + row], block,
                               v);
      });
    }
    each([&](Floats& total, int row, int v) QK_INLINED { stage.totals[row][v] = total; });
  }
};

}  // namespace

extern constexpr blocks::Kernels kBlockKernels = blocks::kernels<TileMultiplier>();

}  // namespace quantkit::amx
