#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace quantkit {
namespace {

constexpr Index kHugePage = 2 << 20;
constexpr std::align_val_t kAlignment{kCacheLine};

// Whole huge pages, and one to spare for aligning the first.
Index mapped_size(Index size) { return round_up(size, kHugePage) + kHugePage; }

}  // namespace

Memory::Memory(Index size, bool huge_pages) : size_(size) {
  if (size < 0 || size > INT64_MAX / 2) throw std::bad_alloc();
  if (size < kHugePage / 4) {
    data_ = static_cast<std::uint8_t*>(operator new(size, kAlignment));
    return;
  }
  mapping_ = mmap(nullptr, mapped_size(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping_ == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<std::uint8_t*>(mapping_) + -reinterpret_cast<std::uintptr_t>(mapping_) % kHugePage;
  if (huge_pages) prefer_huge_pages(size);
}

void Memory::prefer_huge_pages([[maybe_unused]] Index size) const {
#ifdef MADV_HUGEPAGE
  if (mapping_) madvise(data_, round_up(size, kHugePage), MADV_HUGEPAGE);
#endif
}

Memory::~Memory() {
  if (mapping_) {
    munmap(mapping_, mapped_size(size_));
  } else {
    operator delete(data_, kAlignment);
  }
}

// Huge pages gain a percent or two, but asking for them first can double the time of loading.
WeightStore::~WeightStore() {
  if (slab_) slab_->prefer_huge_pages(used_);
}

std::shared_ptr<std::uint8_t> WeightStore::take(Index size, bool huge_pages) {
  size = round_up(size, kCacheLine);
  if (!slab_ || used_ + size > slab_->size()) {
#ifdef __GLIBC__
    // Memory is about to peak, so hand back what reading the model has left with the allocator.
    if (expected_ > 4 * kHugePage) malloc_trim(0);
#endif
    slab_ = std::make_shared<Memory>(std::max(size, expected_), /*huge_pages=*/false);
    used_ = 0;
  }
  std::shared_ptr<std::uint8_t> bytes(slab_, slab_->data() + used_);
  used_ += size;
  expected_ -= size;
  if (huge_pages) slab_->prefer_huge_pages(used_);
  return bytes;
}

}  // namespace quantkit
