// Walks tensors of one shape and any strides together.
#pragma once

#include "rounding.cuh"

constexpr int kMaxRank = 6;

// Axes run from the innermost outwards. The host merges those that it can, so dense tensors have one.
struct Walk {
  int sizes[kMaxRank];
  int rank;
  int runs;
};

struct Operand {
  void* data;
  int strides[kMaxRank];
};

// One run of up to N values along the innermost axis; by default, that of this thread.
template <int N>
class Cursor {
 public:
  explicit Cursor(const Walk& walk, int run = thread_in_grid()) {
    int rest = run;
#pragma unroll
    for (int axis = 0; axis < kMaxRank; ++axis) {
      index_[axis] = rest;
      if (axis + 1 < walk.rank) {
        const int size = axis == 0 ? ceil_div(walk.sizes[0], N) : walk.sizes[axis];
        index_[axis] = rest % size;
        rest /= size;
      } else {
        rest = 0;
      }
    }
    index_[0] *= N;
    count_ = walk.sizes[0] - index_[0];
  }

  template <class T>
  T* address(const Operand& operand) const {
    return static_cast<T*>(operand.data) + offset(operand);
  }

  template <class T>
  Run<T, N> read(const Operand& operand) const {
    return load<N>(address<const T>(operand), count_, operand.strides[0]);
  }

  template <class T>
  void write(const Operand& operand, const Run<T, N>& run) const {
    store(address<T>(operand), run, count_, operand.strides[0]);
  }

  template <class AnyEncoder>
  void write(const Operand& operand, const AnyEncoder& encoder, const Run<float, N>& v) const {
    encoder.write(operand.data, offset(operand), v, count_, operand.strides[0]);
  }

  int count() const { return count_; }  // To the end of the axis.

  int offset(const Operand& operand) const {
    int total = 0;
    for (int axis = 0; axis < kMaxRank; ++axis) total += index_[axis] * operand.strides[axis];
    return total;
  }

 private:
  int index_[kMaxRank];
  int count_;
};
