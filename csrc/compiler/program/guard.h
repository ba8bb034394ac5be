// The guard of the compiling process. The program exports HIP's functions of memory itself, so the
// loader binds every library to those.
#pragma once

#include <cstdint>
#include <string>

namespace ortrocm::compiler {

struct WantedGpu {
  int ordinal;  // It is the parent's, and tells apart partitions that share an address.
  std::string address, arch;
};

// Starts the loaded HIP, and makes that GPU the current one. `total` is the size of its memory.
void start_gpu(void* hip, const WantedGpu& wanted, uint64_t total);

}  // namespace ortrocm::compiler
