// This file and loops.cpp are compiled once for each instruction set, with wider instructions than the CPU
// may have. So all that they include holds only plain structs and templates on the Isa, which the linker
// cannot mistake for portable code.
#include QK_ISA_HEADER
#include "micro/dot_table.h"

namespace quantkit::QK_ISA {

extern constexpr DotKernels kDotKernels = dot_kernels<Isa>();

}  // namespace quantkit::QK_ISA
