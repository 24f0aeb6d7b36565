// Intel's AMX: Sapphire Rapids and later. A pass over the depth sums two by two tiles of 16 pixels by 16
// channels, so it loads one tile for each product.
#pragma once

#include "isa/avx512_vnni.h"
#include "isa/tiles.h"
#include "micro/matrix_kernels.h"

namespace quantkit::amx {

struct Isa : avx512_vnni::Isa {
  static constexpr int kTileRows = 16, kBlockRows = 2 * kTileRows;
  static constexpr int kSpeedup = 5;  // Its peak is 8, at a lower clock.

  static void acquire() { configure_tiles(); }
  static void release() { release_tiles(); }

  // Puts each tile's lines side by side.
  static void arrange(std::uint8_t* panel, Index steps, int vectors) {
    for (Index step = 0; step < steps; ++step, panel += vectors * kTileSize) {
      Ints tiles[kVectors][kLanes];
      for (int v = 0; v < vectors; ++v) {
        QK_UNROLL for (int quad = 0; quad < kLanes; ++quad) {
          tiles[v][quad] = load<Isa>(panel + (quad * vectors + v) * sizeof(Ints));
        }
      }
      std::memcpy(panel, tiles, vectors * kTileSize);
    }
  }

  // A tile of sums is stored only when the next pass needs it, while the other three keep the unit busy.
  template <int Vectors>
  class MatrixUnit {
   public:
    static constexpr Index turns(Index steps) { return (Vectors + 1) / 2 * (steps + 1); }

    template <class Work>
    QK_INLINE void multiply(Ints (*sums)[Vectors], const MatrixBlock& block, Work& work) {
      if (block.rows > kTileRows) [[likely]] {
        pass<0, true>(sums, block, work);
      } else {
        pass<0, false>(sums, block, work);
      }
    }

    QK_INLINE void flush() {
      restart<0>(nullptr), restart<1>(nullptr), restart<2>(nullptr), restart<3>(nullptr);
    }

   private:
    enum { kUpper = 4, kLower, kLeft, kRight };  // The tiles before these hold sums.

    // Loading a tile keeps the decoder busy for half of a product, so the loop must be lean.
    template <int First, bool Tall, class Work>
    QK_INLINE void pass(Ints (*sums)[Vectors], const MatrixBlock& block, Work& work) {
      constexpr bool kWide = First + 1 < Vectors;
      const std::int8_t* weights = block.weights + First * kTileSize;
      const auto step = [&](Index index, bool starts) QK_INLINED {
        const std::uint8_t* const inputs = block.input + work.offset(index);
        stream_tile<kLeft>(weights, kLine);
        load_tile<kUpper>(inputs, block.pitch);
        if (starts) restart<0>(sums[0] + First);
        multiply_tiles<0, kUpper, kLeft>();
        if (Tall) load_tile<kLower>(inputs + kTileRows * block.pitch, block.pitch);
        if (starts) restart<1>(Tall ? sums[kTileRows] + First : nullptr);
        if (Tall) multiply_tiles<1, kLower, kLeft>();
        if (starts) work.turn();
        if (kWide) stream_tile<kRight>(weights + kTileSize, kLine);
        if (starts) restart<2>(kWide ? sums[0] + First + 1 : nullptr);
        if (kWide) multiply_tiles<2, kUpper, kRight>();
        if (starts) restart<3>(kWide && Tall ? sums[kTileRows] + First + 1 : nullptr);
        if (kWide && Tall) multiply_tiles<3, kLower, kRight>();
        work.turn();
        weights += Vectors * kTileSize;
      };
      step(0, true);
      if (First == 0) work.handover();
      for (Index index = 1; index < block.steps; ++index) step(index, false);
      if constexpr (First + 2 < Vectors) pass<First + 2, Tall>(sums, block, work);
    }

    template <int Tile>
    QK_INLINE void restart(Ints* home) {
      if (homes_[Tile]) store_tile<Tile>(homes_[Tile], Vectors * kLine);
      homes_[Tile] = home;
      if (home) zero_tile<Tile>();
    }

    Ints* homes_[4] = {};  // Where the sums in each tile belong.
  };

 private:
  static constexpr Index kLine = sizeof(Ints), kTileSize = kTileRows * kLine;
};

}  // namespace quantkit::amx
