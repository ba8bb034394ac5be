#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>

namespace ortrocm::memory {

// ROCr takes memory from the kernel in whole pages of this size. Smaller requests share one, and
// the tail of a larger one is never used (simple_heap.h, ROCm 6.3 and 7.2).
constexpr size_t kPage = size_t{2} << 20;
constexpr size_t kSmall = kPage / 2;  // up to this size, two tensors fit one page

constexpr size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// A GPU's free bytes. A figure is empty if no source can tell.
struct Free {
  // The lower of HIP's figure and the kernel's. HIP's proves nothing: HIP_HIDDEN_FREE_MEM lowers
  // it (CLR's globalFreeMemory), and under WSL 2 it can be 0 while hipMalloc succeeds.
  std::optional<uint64_t> likely;
  // The kernel's alone. It counts the desktop's buffers, which hipMalloc would push off the GPU.
  std::optional<uint64_t> counted;
};

// One GPU's driver. It is never called with the lock held: hipFree waits for every stream.
class Driver {
 public:
  virtual ~Driver() = default;

  // Returns HIP's status.
  virtual int allocate(void** pointer, size_t size) = 0;
  virtual void free(void* pointer) = 0;

  // Waits for all of the GPU's streams. False if that failed.
  virtual bool synchronize() = 0;

  virtual Free free_bytes() = 0;

  // Has the process's idle models unloaded, if together they hold this much. True if any was.
  virtual bool evict(uint64_t) { return false; }

  // Runs work that may wait for other threads, and lets those threads have the GIL meanwhile.
  virtual void blocking(const std::function<void()>& work) { work(); }
};

}  // namespace ortrocm::memory
