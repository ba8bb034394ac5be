// GPU memory. Each buffer is a piece of one sparse file, which ROCr maps at the buffer's GPU
// address, so untouched memory costs nothing. VRAM is counted in the host's shared state.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "kfd.h"

struct Process;

namespace kfd {

// Offsets in the file. ROCr maps the first two without allocating them.
constexpr uint64_t kEventPageOffset = 4096, kDoorbellOffset = 1 << 20, kFirstBufferOffset = 1 << 30;

class Buffers {
 public:
  Buffers();

  int get_available(kfd_ioctl_get_available_memory_args& args);
  int allocate(kfd_ioctl_alloc_memory_of_gpu_args& args);
  int release(kfd_ioctl_free_memory_of_gpu_args& args);

  // What stands behind every mapping of a device node.
  int file() const { return file_; }

  // Where the CPU finds what a GPU finds at `address`.
  char* on_host(uint64_t address);

 private:
  struct Buffer {
    uint64_t address, size;
    std::optional<int> vram_node;  // empty for host memory
  };
  // Memory of the process's own that was pinned, and given another address on the GPU.
  struct PinnedRange {
    uint64_t host_address, size;
  };

  bool take_vram(int node, uint64_t size);

  const int file_;
  Process& process_;
  std::mutex mutex_;
  uint64_t next_offset_ = kFirstBufferOffset;
  std::map<uint64_t, Buffer> buffers_;      // by offset, which is also the handle
  std::map<uint64_t, PinnedRange> pinned_;  // by GPU address
};

Buffers& buffers();

}  // namespace kfd
