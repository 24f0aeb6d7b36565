// The sizes of one core's data caches, by which work is cut into blocks.
#pragma once

#include "common.h"

namespace quantkit {

struct Caches {
  Index level1, level2;
};

const Caches& caches();

}  // namespace quantkit
