#include "caches.h"

#include <unistd.h>

#include <algorithm>

namespace quantkit {

const Caches& caches() {
  static const Caches measured = [] {
    Caches sizes{32 << 10, 1 << 20};  // Typical, for a system that does not say.
#ifdef _SC_LEVEL2_CACHE_SIZE
    const Index level1 = sysconf(_SC_LEVEL1_DCACHE_SIZE), level2 = sysconf(_SC_LEVEL2_CACHE_SIZE);
    // A second level of several megabytes is shared between cores.
    if (level1 > 0 && level2 > 0) sizes = {level1, std::min<Index>(level2, 2 << 20)};
#endif
    return sizes;
  }();
  return measured;
}

}  // namespace quantkit
