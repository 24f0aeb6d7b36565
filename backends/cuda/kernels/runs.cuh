// Short runs of values that live in registers and move in as few transactions as their address allows.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

constexpr int kBlockThreads = 256;  // Of every kernel but the tiled ones.

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

inline int thread_in_grid() { return blockIdx.x * kBlockThreads + threadIdx.x; }

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run {
  T at[N];
};

using Chunk = Run<u32, 4>;

// Where a value of a window comes from.
template <class T>
struct MaybePadded {
  const T* inside;
  const T* padding;
  bool is_padding;

  const T& operator*() const { return *(is_padding ? padding : inside); }
};

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// Runs move as words, or the compiler would split a run of bytes into narrow accesses.
template <class T, int N>
using Words = Run<u32, sizeof(T) * N / 4>;

template <class T, int N>
bool fits_whole(const T* address, int count) {
  return count >= N && reinterpret_cast<i64>(address) % alignof(Run<T, N>) == 0;
}

// For addresses that the host has aligned, in buffers that it has padded.
template <int N, class T>
Run<T, N> load_aligned(const T* address) {
  const auto words = *reinterpret_cast<const Words<T, N>*>(address);
  return bit_cast<Run<T, N>>(words);
}

template <int N, class T>
void store_aligned(T* address, const Run<T, N>& run) {
  *reinterpret_cast<Words<T, N>*>(address) = bit_cast<Words<T, N>>(run);
}

// Reads at most `count` values, `stride` apart. The rest of the run is unspecified.
template <int N, class T>
Run<T, N> load(const T* address, int count, int stride = 1) {
  if (stride == 1 && fits_whole<T, N>(address, count)) return load_aligned<N>(address);
  Run<T, N> run;
  run.at[0] = *address;
  for (int i = 1; i < N; ++i) run.at[i] = stride != 0 && i < count ? address[i * stride] : run.at[0];
  return run;
}

// Writes at most `count` values, `stride` apart.
template <int N, class T>
void store(T* address, const Run<T, N>& run, int count, int stride = 1) {
  if (stride == 1 && fits_whole<T, N>(address, count)) return store_aligned(address, run);
  for (int i = 0; i < N; ++i) {
    if (i < count) address[i * stride] = run.at[i];
  }
}

// Word i of the result holds byte i of a, b, c and d.
inline Chunk transpose_bytes(u32 a, u32 b, u32 c, u32 d) {
  const u32 ab_low = __byte_perm(a, b, 0x5140), ab_high = __byte_perm(a, b, 0x7362);
  const u32 cd_low = __byte_perm(c, d, 0x5140), cd_high = __byte_perm(c, d, 0x7362);
  return {{__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
           __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)}};
}

// A word with this byte in all four places.
inline u32 repeated(int byte) { return (byte & 0xff) * 0x01010101u; }
