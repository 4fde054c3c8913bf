// Choosing kernels for the CPU that the process runs on.
#pragma once

#include <string>
#include <vector>

#include "kernels/api.h"

namespace ferrule {

// Those that were built and that this CPU runs, fastest first.
std::vector<std::string> instruction_sets();

const Kernels& kernels_for(const std::string& isa);

}  // namespace ferrule
