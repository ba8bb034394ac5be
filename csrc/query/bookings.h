#pragma once

#include <cstdint>
#include <string>

namespace ortrocm {

// The reservations on one GPU, read from the ledger's claim files (docs/multi-gpu.md).
// sharing/claim.py reads the same files; this reader is for the allocator, which runs no Python.
struct Bookings {
  std::string folder;
  std::string gpu;  // its claims' file names start with this
  uint64_t pid_namespace, pid;

  // Bytes that are reserved and not yet allocated. A booking for this whole process is left out.
  uint64_t outstanding() const;
};

}  // namespace ortrocm
