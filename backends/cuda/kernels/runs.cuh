// Short runs of values that live in registers and move in as few transactions as their address allows.
#pragma once

using u8 = unsigned char;
using u32 = unsigned int;
using i64 = long long;

constexpr int kBlockThreads = 256;  // Of every kernel but the tiled ones.

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

inline int thread_in_grid() { return blockIdx.x * kBlockThreads + threadIdx.x; }

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Run {
  T at[N];
};

template <class T, int N>
bool fits_whole(const T* address, int count) {
  return count >= N && reinterpret_cast<i64>(address) % alignof(Run<T, N>) == 0;
}

// For addresses that the host has aligned, in buffers that it has padded.
template <int N, class T>
Run<T, N> load_aligned(const T* address) {
  // As words, or the compiler would split a run of bytes into narrow loads.
  const auto words = *reinterpret_cast<const Run<u32, sizeof(T) * N / 4>*>(address);
  Run<T, N> run;
  memcpy(&run, &words, sizeof(run));
  return run;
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
  if (stride == 1 && fits_whole<T, N>(address, count)) {
    Run<u32, sizeof(T) * N / 4> words;
    memcpy(&words, &run, sizeof(run));
    *reinterpret_cast<decltype(words)*>(address) = words;
    return;
  }
  for (int i = 0; i < N; ++i) {
    if (i < count) address[i * stride] = run.at[i];
  }
}
