// The allocator that takes the place of ONNX Runtime's arena: one for a GPU, shared by its
// sessions.
//
// Where a tensor goes:
// - While a model loads, it is packed with the other weights.
// - A run that a recorded one covers takes one block, its slab, laid out like that run. The layout
//   is only a hint: each place is checked to be clear. What the run will keep stays outside.
// - Any other run is recorded, and gets a block of nearly its own size for each large tensor. The
//   most similar layout is its guide to which tensors can share one: siblings (layout.h), and the
//   guests of a larger tensor (hosts.h).
// - Outside a slab, small tensors share pages. Outputs that fill pages badly share larger blocks,
//   once the caller holds several.
// Before the pool grows past its highest need or its peak so far, idle blocks go back to the
// driver. Those that a steady run goes round stay, or it would swap them with the driver for ever.
//
// The stream rule. ONNX Runtime frees a tensor once its last kernel is queued, not done. So memory
// that a call has freed may go only to that same call, until the call has ended and its stream has
// been synchronised. This needs one thread and one stream for each call; a session that would have
// more keeps the arena.
#pragma once

#include <stdexcept>

#include "supply.h"

namespace ortrocm::memory {

// Thrown into ONNX Runtime, which would crash on a null pointer.
struct AllocationError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Pool {
 public:
  Pool(Supply& supply, const Calls& calls) : supply_(supply), calls_(calls) {}

  // `scratch` is for memory that a run needs once only, such as for an algorithm search.
  void* allocate(Lock& lock, Call& call, size_t size, bool scratch);

  // Never calls the driver. `call` is this thread's, or null.
  void free(Block& block, const void* pointer, Call* call);

  // The end of a call, in two steps. Before the second, its stream must have been synchronised, and
  // it must have left `calls`.
  void release_blocks(Call& call);
  void end(Call& call, bool completed);

  void trim(Lock& lock, const Account& account);

 private:
  struct Place {
    Block* block;
    size_t offset;
  };
  struct PendingFree {
    Block* block;
    size_t offset;
    CallId last_user;  // no call that arrived later can be using it
  };

  Place place_weight(Lock& lock, Call& call, size_t size);
  Place place_in_slab(Lock& lock, Call& call, size_t size, const Layout::Tensor* planned);
  Place place_small(Lock& lock, Call& call, size_t size);
  Place place_sibling(Lock& lock, Call& call, size_t size, const Layout::Tensor& planned);
  Place place_kept(Lock& lock, Call& call, size_t size);
  Place place_guest(Call& call, size_t size, const Layout::Tensor& planned);
  Place place_large(Lock& lock, Call& call, size_t size, const Layout::Tensor* planned);
  Place place_in_gap(Call& call, Block::Index& shared, size_t size);
  void take_slab(Lock& lock, Call& call, bool is_smaller);
  void release_slab(Call& call);
  Block* grow(Lock& lock, Call& call, size_t least, size_t preferred);
  std::pair<Block*, Grant> try_growing(Lock& lock, Call& call, size_t size);
  Block* reuse_or_grow(Lock& lock, Call& call, size_t least, size_t preferred);
  Block::Tensor remove(Block& block, size_t offset);
  uint64_t ceiling() const;

  Supply& supply_;
  const Calls& calls_;
  std::vector<PendingFree> pending_frees_;
  uint64_t allocated_ = 0, highest_need_ = 0, peak_ = 0;
};

}  // namespace ortrocm::memory
