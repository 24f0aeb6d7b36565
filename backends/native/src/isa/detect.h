// Which instruction sets this CPU runs.
#pragma once

#include <string>
#include <vector>

#include "micro/microkernels.h"

namespace quantkit {

// The slowest first.
std::vector<std::string> supported_isas();

// Throws for an instruction set that the CPU lacks, so no caller can reach an illegal instruction.
const Microkernels& microkernels_for(const std::string& isa);

// Asks Linux for AMX, which it refuses if a thread has a small stack for signals. From then on it refuses
// such stacks, so this is not done on loading.
bool request_tiles();

}  // namespace quantkit
