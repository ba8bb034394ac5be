// Counts what libraries take from hipMalloc for themselves: ONNX Runtime's arena, MIGraphX's
// weights, the workspaces of BLAS and MIOpen. The count is the kernel's, in whole pages.
#pragma once

#include <unordered_map>

#include "supply.h"

namespace ortrocm::memory {

class LibraryMemory {
 public:
  // `allocate` writes `*pointer`, and returns HIP's status. So does this.
  // While the pages last, they also count in `tally`, if there is one.
  int allocate(Lock& lock, Call& call, void** pointer, size_t size,
               const std::function<int()>& allocate, Tally tally = nullptr);

  // The same for a hipFree, of any pointer.
  int free(Lock& lock, void* pointer, const std::function<int()>& free);

  // For an allocation that several programs now share, so that dropping one would not free it.
  void take_out_of_tally(void* pointer);

 private:
  // One large allocation, or one page that small ones share. It counts for whoever came first.
  struct Pages {
    Supply* supply;
    std::shared_ptr<Account> account;
    uint64_t size;
    size_t allocations;
    Tally tally;
    std::weak_ptr<Model> keeper;  // if they count in its `kept_by_libraries`

    void count(int64_t change) const;
  };

  void track(void* pointer, uintptr_t start, Pages pages);
  std::optional<Pages> untrack(void* pointer);

  std::unordered_map<void*, uintptr_t> starts_;  // of each allocation's pages
  std::unordered_map<uintptr_t, Pages> pages_;
};

// One for all GPUs, since hipFree is not told whose pointer it has. Never destroyed.
inline LibraryMemory& library_memory = *new LibraryMemory;

}  // namespace ortrocm::memory
