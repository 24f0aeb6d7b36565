// Long-lived memory: arenas and packed weights.
#pragma once

#include <memory>

#include "common.h"

namespace quantkit {

// Uninitialised bytes that start on a cache line. Large blocks ask for huge pages, because a layer
// walks through more memory than the TLB covers with small ones.
class Memory {
 public:
  explicit Memory(Index size, bool huge_pages = true);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  std::uint8_t* data() const { return data_; }
  Index size() const { return size_; }

  // Only advice. The system moves pages that are already in use when it finds the time.
  void prefer_huge_pages(Index size) const;

 private:
  std::uint8_t* data_;
  Index size_;
  void* mapping_ = nullptr;
};

// Lays a program's weights end to end in the order of their use, so that a kernel which prefetches past
// its own weights warms those of the next layer.
class WeightStore {
 public:
  explicit WeightStore(Index expected_size) : expected_(expected_size) {}
  ~WeightStore();
  WeightStore(const WeightStore&) = delete;

  // With `huge_pages`, the bytes have them from the start, which takes longer.
  std::shared_ptr<std::uint8_t> take(Index size, bool huge_pages = false);

 private:
  std::shared_ptr<Memory> slab_;
  Index used_ = 0;
  Index expected_;
};

}  // namespace quantkit
