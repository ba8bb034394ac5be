#pragma once

#include <string>
#include <vector>

#include "memory.h"

namespace ortrocm {

struct SmiQuery {
  std::vector<std::string> libraries;  // tried in order, until one has loaded in this process
  uint64_t pci_id;                     // domain << 32 | bus << 8 | device << 3 | function
  bool gtt;                            // the shared pool instead of VRAM
};

// Never waits as long as two seconds, whatever rocm_smi does.
Memory rocm_smi_memory(const SmiQuery& query);

}  // namespace ortrocm
