// Lets the MIGraphX programs of one loaded model share the weights that are the same bytes.
//
// MIGraphX uploads a weight by one hipMalloc and then one hipMemcpy (write_to_gpu in
// src/targets/gpu/hip.cpp), so its content is not known when it is allocated. A load is therefore
// told which uploads to expect, from an earlier load or compile of that program. An allocation
// whose expected content is already on the GPU gets that buffer, and its copy is checked and
// skipped. A copy that does not match fails, since it would corrupt the programs that are live.
//
// memory::mutex guards all of this. Functions that take a Lock need it held; the others take it.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../memory/call.h"
#include "../memory/lock.h"

namespace ortrocm::hooks {

// An allocation's size, and the fingerprint of what was copied to it, or 0.
using Upload = std::pair<uint64_t, uint64_t>;
using Uploads = std::vector<Upload>;

// The weights that one loaded model has on the GPU.
struct SharedWeights {
  std::multimap<Upload, void*> buffers;
};

// Follows one compile or load, on the thread that makes it, for as long as it lasts.
class UploadWatch {
 public:
  static inline thread_local UploadWatch* current = nullptr;

  struct Outcome {
    Uploads uploads;          // those that outlast the step, in order
    uint64_t duplicated = 0;  // bytes that it could have been lent, had they been expected
  };

  UploadWatch(std::shared_ptr<SharedWeights> weights, Uploads expected);
  ~UploadWatch() { current = nullptr; }
  UploadWatch(const UploadWatch&) = delete;

  // Whether a buffer was lent that has not had its matching copy. The program is then unusable.
  bool has_mispredicted() const;

  // For a sound program: offers its weights to later ones.
  Outcome finish();

  // For the hooks.
  void* lend(memory::Lock& lock, size_t size);
  void note_allocation(memory::Lock& lock, void* pointer, size_t size);
  void note_free(memory::Lock& lock, void* pointer);
  std::optional<int> before_copy(void* to, const void* from, size_t size, int kind);

 private:
  struct Allocation {
    char* pointer;
    size_t size;
    bool is_lent;
    int copies = 0;
    uint64_t fingerprint = 0, digest = 0;  // of its first copy, if that has filled it
  };

  std::shared_ptr<SharedWeights> weights_;
  Uploads expected_;
  size_t next_ = 0;  // in `expected_`
  std::vector<Allocation> allocations_;
  bool mispredicted_ = false;
};

// Loads a program, perhaps more than once, so that it shares what it can. `uploads` are those to
// expect, and are brought up to date. `load` gives null if it fails, and so does this.
std::shared_ptr<void> load_sharing(const std::shared_ptr<SharedWeights>& weights, Uploads& uploads,
                                   const memory::Call& call,
                                   const std::function<std::shared_ptr<void>()>& load);

// Ends one program's use of a buffer. True if another still uses it, so that it must not be freed.
bool release_weight(memory::Lock& lock, void* pointer);

// Hooks hipMemcpy in MIGraphX's GPU target, which is loaded late. It takes the loader's lock.
void hook_uploads(const std::string& path);

}  // namespace ortrocm::hooks
