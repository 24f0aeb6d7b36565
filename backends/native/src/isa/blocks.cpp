// Compiled once for each instruction set, like dots.cpp.
#include QK_ISA_HEADER
#include "micro/blocks.h"

namespace quantkit::QK_ISA {

extern constexpr blocks::Kernels kBlockKernels = blocks::kernels<blocks::Multiplier<Isa>>();

}  // namespace quantkit::QK_ISA
