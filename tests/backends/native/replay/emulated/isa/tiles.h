// AMX's instructions in plain C++, after the pseudocode in Intel's manual. The build finds this file first.
#pragma once

#include <cassert>
#include <cstdint>
#include <cstring>

namespace quantkit::amx {

inline thread_local int depth;  // Of a product, in bytes. 0 while the tiles have no shapes.
inline thread_local std::uint8_t tiles[8][16][64];

template <int Depth = 64>
void configure_tiles() {
  depth = Depth;
}

inline void release_tiles() { depth = 0; }

// The hardware faults on a tile that has no shape.
template <int Tile>
auto& tile() {
  static_assert(0 <= Tile && Tile < 8);
  assert(depth > 0);
  return tiles[Tile];
}

template <int Tile>
void zero_tile() {
  std::memset(tile<Tile>(), 0, sizeof tiles[0]);
}

template <int Tile>
void load_tile(const void* from, std::int64_t pitch) {
  for (int row = 0; row < (Tile < 6 ? 16 : depth / 4); ++row) {
    std::memcpy(tile<Tile>()[row], static_cast<const char*>(from) + row * pitch, Tile / 2 == 2 ? depth : 64);
  }
}

template <int Tile>
void stream_tile(const void* from, std::int64_t pitch) {
  load_tile<Tile>(from, pitch);
}

template <int Tile>
void store_tile(void* to, std::int64_t pitch) {
  for (int row = 0; row < 16; ++row) std::memcpy(static_cast<char*>(to) + row * pitch, tile<Tile>()[row], 64);
}

// It touches only the tiles, and under a sanitizer it would take most of the tests' time.
template <class Input>
[[gnu::no_sanitize("address", "undefined"), gnu::optimize("O3")]] void multiply(
    std::uint8_t (&out)[16][64], const std::uint8_t (&left)[16][64], const std::uint8_t (&right)[16][64]) {
  for (int m = 0; m < 16; ++m) {
    std::uint32_t sums[16];
    std::memcpy(sums, out[m], sizeof sums);
    for (int k = 0; k < depth / 4; ++k) {
      for (int n = 0; n < 16; ++n) {
        for (int i = 0; i < 4; ++i)
          sums[n] += static_cast<Input>(left[m][4 * k + i]) * static_cast<std::int8_t>(right[k][4 * n + i]);
      }
    }
    std::memcpy(out[m], sums, sizeof sums);
  }
}

template <int Sums, int Inputs, int Weights>
void multiply_tiles() {
  static_assert(Sums != Inputs && Sums != Weights && Inputs != Weights);
  multiply<std::uint8_t>(tile<Sums>(), tile<Inputs>(), tile<Weights>());
}

template <int Sums, int Inputs, int Weights>
void multiply_signed_tiles() {
  static_assert(Sums < 4 && Inputs / 2 == 2 && Weights / 2 == 3);
  multiply<std::int8_t>(tile<Sums>(), tile<Inputs>(), tile<Weights>());
}

}  // namespace quantkit::amx
