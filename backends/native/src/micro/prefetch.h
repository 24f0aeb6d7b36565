// For loops that read straight through memory. The hardware's own prefetcher stops at the end of each page.
#pragma once

#include "micro/vectors.h"

namespace quantkit {

// Into L2. Past the end of a buffer, it does nothing.
template <class Isa>
QK_INLINE void prefetch_page_ahead(const void* address) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(address) + 4096), 0, 2);
}

}  // namespace quantkit
