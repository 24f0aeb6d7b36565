// Rotary embeddings and causal attention, in float32.
#include "exp.cuh"
#include "fold.cuh"
#include "ptx.cuh"
#include "walk.cuh"

struct SinusoidArguments {
  Walk walk;
  Operand out;
  Operand x;
  float lead;  // In half turns: the cosine is the sine a quarter of a turn on.
};

inline float sine(float x, double lead) {
  constexpr double kPi = 3.141592653589793;
  if (!(fabsf(x) <= 0x1p31f)) return __int_as_float(0x7fc00000);
  const double half_turns = rint(x / kPi + lead), rest = x - (half_turns - lead) * kPi;
  double series = 0, factorial = 1307674368000;
#pragma unroll
  for (int n = 15; n > 0; factorial /= n * (n - 1), n -= 2)
    series = series * (rest * rest) + (n % 4 == 1 ? 1 : -1) / factorial;
  return static_cast<float>(series * (static_cast<int>(half_turns) % 2 ? -rest : rest));
}

extern "C" __global__ void sinusoid(SinusoidArguments args) {
  if (thread_in_grid() >= args.walk.runs) return;
  const Cursor<1> cursor(args.walk);
  *cursor.address<float>(args.out) = sine(*cursor.address<const float>(args.x), args.lead);
}

// A tensor of (batch, heads, tokens, size), with no gaps along the last axis.
struct Heads {
  float* data;
  float* const* borrowed;  // If not null, it holds the address instead.
  int sample_stride;
  int head_stride;
  int token_stride;

  float* at(int sample, int head, int token) const {
    return (borrowed ? *borrowed : data) + sample * sample_stride + head * head_stride + token * token_stride;
  }
};

struct RotaryArguments {
  float* out;  // Dense, with its heads side by side.
  Heads x;
  Heads cosines;
  Heads sines;
  int values;
  int tokens;
  int heads;
  int size;
  int pairs;
  int interleaved;
};

extern "C" __global__ void rotary(RotaryArguments args) {
  await_previous_kernel();
  if (thread_in_grid() >= args.values) return;
  const int i = thread_in_grid() % args.size, line = thread_in_grid() / args.size;
  const int token = line / args.heads % args.tokens, sample = line / args.heads / args.tokens;
  const float* x = args.x.at(sample, line % args.heads, token);
  float y = x[i];
  if (i < 2 * args.pairs) {
    const bool is_second = args.interleaved ? i % 2 : i >= args.pairs;
    const int pair = args.interleaved ? i / 2 : i - is_second * args.pairs;
    const int apart = args.interleaved ? 1 : args.pairs;
    const float cos = args.cosines.at(sample, 0, token)[pair], sin = args.sines.at(sample, 0, token)[pair];
    y = is_second ? x[i - apart] * sin + y * cos : y * cos - x[i + apart] * sin;
  }
  args.out[thread_in_grid()] = y;
}

// The rule sums over the keys that are not padding, so attention goes by a list of those.
struct KeyListArguments {
  const u8* mask;  // [batch][total], or null.
  int* positions;  // [batch][total]
  int* counts;     // [batch][total - past]: how many of the list each new token sees.
  int past;
  int total;
};

// A block takes a sample, and a thread a span of its keys.
extern "C" __global__ void list_keys(KeyListArguments args) {
  __shared__ int found[kBlockThreads];
  const int sample = blockIdx.x, thread = threadIdx.x, span = ceil_div(args.total, kBlockThreads);
  const int first = thread * span, last = min(first + span, args.total);
  const auto is_seen = [&](int key) { return !args.mask || args.mask[sample * args.total + key]; };
  int count = 0;
  for (int key = first; key < last; ++key) count += is_seen(key);
  found[thread] = count;
  __syncthreads();
  count = 0;
  for (int other = 0; other < thread; ++other) count += found[other];
  for (int key = first; key < last; ++key) {
    if (is_seen(key)) args.positions[sample * args.total + count++] = key;
    if (key >= args.past) args.counts[sample * (args.total - args.past) + key - args.past] = count;
  }
}

struct CausalArguments {
  Heads out;
  Heads queries;
  Heads keys;
  Heads values;
  Heads cached_keys;
  Heads cached_values;
  const int* positions;
  const int* counts;
  float* scores;  // [batch][kv_heads][tokens][sharing][total], by a key's place in the list.
  int tokens;     // Of this launch, which may have only some of the new ones.
  int kv_heads;
  int sharing;
  int size;
  int past;
  int total;
  float scale;
};

constexpr int kTileQueries = kBlockThreads / 32, kTileKeys = kBlockThreads, kTileColumns = 32;

// A block's queries: eight that read one key-value head, counted by token and then by head. So many blocks as
// there are `parts` share them.
class QueryTile {
 public:
  QueryTile(const CausalArguments& args, int parts) : args_(args) {
    const int queries = args.tokens * args.sharing, tiles = ceil_div(queries, kTileQueries);
    const int matrix = blockIdx.x / parts / tiles;
    part = blockIdx.x % parts;
    sample_ = matrix / args.kv_heads;
    kv_head_ = matrix % args.kv_heads;
    first_ = blockIdx.x / parts % tiles * kTileQueries;
    count = min(queries - first_, kTileQueries);
    scores_ = args.scores + (matrix * queries + first_) * args.total;
  }

  // Queries past the end repeat the last.
  float* row(const Heads& x, int query) const {
    const int index = first_ + min(query, count - 1);
    return x.at(sample_, kv_head_ * args_.sharing + index % args_.sharing, index / args_.sharing);
  }

  int keys_seen_by(int query) const {
    return args_.counts[sample_ * (args_.total - args_.past) + (first_ + query) / args_.sharing];
  }

  float* scores(int query) const { return scores_ + query * args_.total; }

  // Gives a function from a place in the list to its row, of the keys or of the values.
  auto listed(const Heads& cached, const Heads& fresh) const {
    const float *early = cached.at(sample_, kv_head_, 0), *late = fresh.at(sample_, kv_head_, 0);
    const int *positions = args_.positions + sample_ * args_.total, past = args_.past;
    return [=, &cached, &fresh](int place) {
      const int key = positions[place];
      return key < past ? early + key * cached.token_stride : late + (key - past) * fresh.token_stride;
    };
  }

  int part, count;

 private:
  const CausalArguments& args_;
  int sample_, kv_head_, first_;
  float* scores_;
};

// A thread takes a key. It asks for 64 of its values, N at a time, before it waits for any.
template <int N>
void scores(const CausalArguments& args) {
  constexpr int kDepth = 64;
  __shared__ Run<float, kDepth> queries[kTileQueries];
  await_previous_kernel();
  const QueryTile tile(args, ceil_div(args.total, kTileKeys));
  const int longest = tile.keys_seen_by(tile.count - 1), place = tile.part * kTileKeys + threadIdx.x;
  if (tile.part * kTileKeys >= longest) return;
  const float* own_key = tile.listed(args.cached_keys, args.keys)(min(place, longest - 1));
  const float* own_query = tile.row(args.queries, threadIdx.x / 32);

  float sums[kTileQueries] = {};
  for (int first = 0; first < args.size; first += kDepth) {
    const int left = args.size - first;
    Run<float, N> key[kDepth / N];
#pragma unroll
    for (int at = 0; at < kDepth; at += N) key[at / N] = load_aligned<N>(own_key + first + min(at, left - N));
#pragma unroll
    for (int at = threadIdx.x % 32; at < kDepth; at += 32)
      queries[threadIdx.x / 32].at[at] = own_query[first + min(at, left - 1)];
    __syncthreads();
#pragma unroll
    for (int at = 0; at < kDepth; at += N) {
      if (at >= left || place >= longest) break;
      for (int query = 0; query < kTileQueries; ++query) {
        const auto q = load_aligned<N>(queries[query].at + at);
        for (int i = 0; i < N; ++i) sums[query] = fmaf(q.at[i], key[at / N].at[i], sums[query]);
      }
    }
    __syncthreads();
  }
  for (int query = 0; query < kTileQueries; ++query) {
    if (query < tile.count && place < longest) tile.scores(query)[place] = sums[query] * args.scale;
  }
}

// A warp takes a query, and a lane one column, whose sum is a chain over the keys. So that no link waits for
// global memory, the block fetches the next 256 values while it chains these.
template <int N>
void mix(const CausalArguments& args) {
  constexpr int kAcross = kTileColumns / N, kKeysAtOnce = kBlockThreads / kAcross;
  __shared__ Run<float, kTileColumns> values[kTileKeys];
  __shared__ Run<float, kTileKeys> shares[kTileQueries];
  await_previous_kernel();
  const QueryTile tile(args, ceil_div(args.size, kTileColumns));
  const int query = threadIdx.x / 32, lane = threadIdx.x % 32, first_column = tile.part * kTileColumns;
  const int longest = tile.keys_seen_by(tile.count - 1);
  const int length = query < tile.count ? tile.keys_seen_by(query) : 0;
  const float* scores = tile.scores(min(query, tile.count - 1));

  const auto value = tile.listed(args.cached_values, args.values);
  const int own_key = threadIdx.x / kAcross, own_column = threadIdx.x % kAcross * N;
  Run<float, N> held[kAcross] = {};
  const auto fetch = [&](int first) {
    if (first >= longest || first_column + own_column >= args.size) return;
#pragma unroll
    for (int i = 0; i < kAcross; ++i) {
      const int place = min(first + own_key + i * kKeysAtOnce, longest - 1);
      held[i] = load_aligned<N>(value(place) + first_column + own_column);
    }
  };
  fetch(0);

  // Past its end a row repeats its last score, so that loads need no branch between them.
  const auto score = [&](int i) { return scores[min(i, length - 1)]; };
  float highest = scores[0];
  for (int first = 0; first < length; first += kTileKeys) {
    for (int i = 0; i < kTileKeys; i += 32) highest = greater(highest, score(first + i + lane));
  }
  for (int half = 16; half > 0; half /= 2) highest = greater(highest, __shfl_xor_sync(~0u, highest, half));
  const auto power = [&](int i) { return polynomial_exp(score(i) - highest); };
  const float share = 1.0f / fold_row(lane, length, 0.0f, [](float a, float b) { return a + b; }, power);

  float y = 0;
  for (int first = 0; first < longest; first += kTileKeys) {
    const int count = min(length - first, kTileKeys);
#pragma unroll
    for (int i = 0; i < kAcross; ++i)
      store_aligned(values[own_key + i * kKeysAtOnce].at + own_column, held[i]);
    if (count > 0) {
      for (int i = 0; i < kTileKeys; i += 32) shares[query].at[i + lane] = power(first + i + lane) * share;
    }
    __syncthreads();
    fetch(first + kTileKeys);
#pragma unroll 16
    for (int i = 0; i < count; ++i) y = fmaf(shares[query].at[i], values[i].at[lane], y);
    __syncthreads();
  }
  if (query < tile.count && first_column + lane < args.size)
    tile.row(args.out, query)[first_column + lane] = y;
}

#define CAUSAL_ATTENTION(part, run)                                                                         \
  extern "C" __global__ void __launch_bounds__(kBlockThreads) causal_##part##_##run(CausalArguments args) { \
    part<run>(args);                                                                                        \
  }

CAUSAL_ATTENTION(scores, 1)
CAUSAL_ATTENTION(scores, 4)
CAUSAL_ATTENTION(mix, 1)
CAUSAL_ATTENTION(mix, 4)
