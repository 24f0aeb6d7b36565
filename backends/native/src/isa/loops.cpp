// Compiled once for each instruction set, like dots.cpp.
#include QK_ISA_HEADER
#include "micro/table.h"

namespace quantkit::QK_ISA {

extern const DotKernels kDotKernels;
extern const winograd::Kernels kWinogradKernels;
extern const blocks::Kernels kBlockKernels;
extern constexpr Microkernels kMicrokernels = microkernels<Isa>(kDotKernels, kWinogradKernels, kBlockKernels);

}  // namespace quantkit::QK_ISA
