// Compiled once for each instruction set, like dots.cpp.
#include QK_ISA_HEADER
#include "micro/table.h"

namespace quantkit::QK_ISA {

extern const DotKernels kDotKernels;
extern constexpr Microkernels kMicrokernels = microkernels<Isa>(kDotKernels);

}  // namespace quantkit::QK_ISA
