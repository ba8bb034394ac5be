#pragma once

#include <string>
#include <vector>

#include "hip.h"
#include "rocm_smi.h"

namespace ortrocm {

struct Probe {
  std::string source;  // empty if neither answered
  Memory memory{};
  std::vector<std::string> failures;
};

// Asks hipMemGetInfo and, if that fails, rocm_smi. A null source is not asked.
Probe probe_memory(const Hip* hip, int ordinal, const SmiQuery* smi);

}  // namespace ortrocm
