// AMX's instructions. GCC's intrinsics take a tile's number only as a literal, and do not say what they read.
#pragma once

#include <cstdint>

#include "micro/vectors.h"

namespace quantkit::amx {

// Tiles 0 to 3 hold 16 by 16 sums, 4 and 5 inputs, and 6 and 7 weights. A product is `Depth` bytes deep.
template <int Depth = 64>
QK_INLINE void configure_tiles() {
  alignas(64) static constexpr struct {
    std::uint8_t palette = 1, reserved[15] = {};
    std::uint16_t row_bytes[16] = {64, 64, 64, 64, Depth, Depth, 64, 64};
    std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, Depth / kQuad, Depth / kQuad};
  } kShapes;
  asm volatile("ldtilecfg %0" ::"m"(kShapes));
}

QK_INLINE void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
QK_INLINE void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
QK_INLINE void load_tile(const void* from, std::int64_t pitch) {
  asm volatile("tileloadd (%1,%2,1), %%tmm%c0" ::"i"(Tile), "r"(from), "r"(pitch) : "memory");
}

// For bytes that should not push others out of L1.
template <int Tile>
QK_INLINE void stream_tile(const void* from, std::int64_t pitch) {
  asm volatile("tileloaddt1 (%1,%2,1), %%tmm%c0" ::"i"(Tile), "r"(from), "r"(pitch) : "memory");
}

template <int Tile>
QK_INLINE void store_tile(void* to, std::int64_t pitch) {
  asm volatile("tilestored %%tmm%c0, (%1,%2,1)" ::"i"(Tile), "r"(to), "r"(pitch) : "memory");
}

// Unsigned bytes times signed ones.
template <int Sums, int Inputs, int Weights>
QK_INLINE void multiply_tiles() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}

template <int Sums, int Inputs, int Weights>
QK_INLINE void multiply_signed_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Inputs), "i"(Weights));
}

}  // namespace quantkit::amx
