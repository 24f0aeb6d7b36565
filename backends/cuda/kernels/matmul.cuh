// The product of two activations. They have any strides, so attention's heads are read where they lie.
#pragma once

#include "lines.cuh"
#include "ptx.cuh"
#include "tile.cuh"
#include "walk.cuh"

constexpr int kMatmulSize = 64;

struct MatmulArguments {
  Walk walk;  // Over the batch.
  Operand out;
  Operand x;
  Operand y;
  Lines rows;
  Lines columns;
  int depth;
  float multiplier;
  Encoder encoder;
};

// Which tile of which matrix this block computes.
struct MatmulBlock {
  const int across, down;
  const int first_row = blockIdx.x / across % down * kMatmulSize;
  const int first_column = blockIdx.x % across * kMatmulSize;
  const Cursor<1> matrix;

  template <class Arguments>
  explicit MatmulBlock(const Arguments& args)
      : across(ceil_div(args.columns.lines, kMatmulSize)),
        down(ceil_div(args.rows.lines, kMatmulSize)),
        matrix(args.walk, blockIdx.x / across / down) {}

  // `row` and `column` count within the tile.
  template <class Arguments, int N>
  void write(const Arguments& args, int row, int column, Run<float, N> products) const {
    const int left = args.columns.lines - first_column - column;
    if (first_row + row >= args.rows.lines || left <= 0) return;
    for (float& product : products.at) product *= args.multiplier;
    const int offset = (first_row + row) * args.columns.lines + first_column + column;
    args.encoder.write(args.out.data, matrix.offset(args.out) + offset, products, left);
  }
};

using MatmulTile = Tile<kMatmulSize, kMatmulSize>;

// Sixteen values of a line from position `at`, as int8, with zeros past the depth.
inline Chunk signed_chunk(const u8* line, const Lines& lines, int at, int depth) {
  if (at >= depth) return {};
  const auto bytes = load<16>(line + at * lines.depth_stride, depth - at, lines.depth_stride);
  return truncated(lines.as_int8(bit_cast<Chunk>(bytes)), depth - at, 0);
}

// sum((x - a) * (y - b)) = sum(x * y) - b * sum(x) - a * sum(y) + depth * a * b. The multiplier adds one step
// to the first sum, while each thread totals the chunks that pass through its hands.
template <class Multiplier>
void matmul(const MatmulArguments& args) {
  constexpr int kSlots = MatmulTile::kSlots;
  __shared__ MatmulTile::Stage stages[2];
  __shared__ Chunk line_totals[2 * kMatmulSize];
  const MatmulTile tile;
  const MatmulBlock block(args);

  const auto is_row = [](int slot) { return slot < MatmulTile::kRowSlots; };
  const auto index = [&](int slot) {
    const int line = tile.fetched_line(slot);
    return is_row(slot) ? line : tile.column_on(line - kMatmulSize);
  };
  const u8* x = block.matrix.address<const u8>(args.x);
  const u8* y = block.matrix.address<const u8>(args.y);
  Chunk held[kSlots];
  const auto fetch = [&](int first) {
    const int at = first + tile.fetched_chunk() * sizeof(Chunk);
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      const u8* line = is_row(slot) ? x + args.rows.offset(block.first_row + index(slot))
                                    : y + args.columns.offset(block.first_column + index(slot));
      held[slot] = signed_chunk(line, is_row(slot) ? args.rows : args.columns, at, args.depth);
    }
  };

  const Multiplier multiply(stages);
  MatmulTile::Sums sums = {};
  int totals[kSlots] = {};
  fetch(0);
  for (int step = 0; step * kStepBytes < args.depth; ++step) {
    for (int slot = 0; slot < kSlots; ++slot) {
      tile.place(stages[step % 2], slot) = held[slot];
      for (const u32 word : held[slot].at) totals[slot] = dp4a<true>(word, 0x01010101, totals[slot]);
    }
    __syncthreads();  // One barrier is enough: a warp that runs ahead writes to the other stage.
    fetch((step + 1) * kStepBytes);
    multiply(step % 2, sums);
  }

  for (int slot = 0; slot < kSlots; ++slot)
    line_totals[(is_row(slot) ? 0 : kMatmulSize) + index(slot)].at[tile.fetched_chunk()] = totals[slot];
  __syncthreads();
  const auto total = [&](int line) {
    const Chunk parts = line_totals[line];
    return parts.at[0] + parts.at[1] + parts.at[2] + parts.at[3];
  };

  // Unsigned, because a term may wrap round although the result fits.
  const u32 a = args.rows.zero_point, b = args.columns.zero_point;
  const int column = tile.first_summed_column();
  u32 column_terms[kThreadColumns];
  for (int i = 0; i < kThreadColumns; ++i)
    column_terms[i] = a * (args.depth * b - total(kMatmulSize + column + i));
#pragma unroll
  for (int row = 0; row < MatmulTile::kThreadRows; ++row) {
    const u32 row_term = b * total(tile.summed_row(row));
    Run<float, kThreadColumns> products;
    for (int i = 0; i < kThreadColumns; ++i)
      products.at[i] = static_cast<float>(static_cast<int>(sums[row].at[i] + column_terms[i] - row_term));
    block.write(args, tile.summed_row(row), column, products);
  }
}
