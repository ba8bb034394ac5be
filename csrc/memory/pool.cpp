#include "pool.h"

#include <string>
#include <tuple>

namespace ortrocm::memory {
namespace {

constexpr size_t kAlignment = 256;           // as in ONNX Runtime's arena, which kernels count on
constexpr size_t kAbsurd = size_t{1} << 60;  // sums of sizes up to this cannot overflow
constexpr size_t kLargestSharedBlock = 16 * kPage;
constexpr size_t kUnrecorded = SIZE_MAX;

// The pool may exceed its highest need by this share, and a block its tensor.
constexpr double kSlack = 0.03;
// While runs overlap, a small one leaves a far larger block to the run that will need it.
constexpr size_t kLargestSlabRatio = 4;
// And one with this share of its layout's size always takes a slab: each hipFree stalls them all.
constexpr double kNearlyAsLarge = 0.7;
// An output keeps a block to itself if it fills this share, since a shared block is easily pinned.
constexpr double kWellFilled = 0.85;

size_t pages(double size) { return round_up(static_cast<size_t>(size), kPage); }

// The block of up to `most` bytes that tensors of this size fill best. Layers repeat the sizes of
// their weights, and runs those of their outputs.
size_t best_block_size(size_t tensor, size_t most) {
  size_t best = pages(tensor);
  auto unused = [&](size_t block) { return static_cast<double>(block % tensor) / block; };
  for (size_t block = best; block <= most && unused(best) > kSlack; block += kPage)
    if (unused(block) < unused(best)) best = block;
  return best;
}

Block::Index& index_of(const Block& shared) {
  return shared.size > kPage ? shared.account->shared_by_siblings : shared.account->shared_by_small;
}

[[noreturn]] void throw_out_of_memory(size_t size) {
  throw AllocationError("out of GPU memory for " + std::to_string(size) + " bytes");
}

}  // namespace

void* Pool::allocate(Lock& lock, Call& call, size_t size, bool scratch) {
  // The other runs of a failed model stop here, before a kernel writes by stale descriptors.
  if (call.model->failure) throw_out_of_memory(size);
  size = round_up(std::min(size, kAbsurd), kAlignment);

  call.used_pool = true;
  bool recorded = call.kind == Call::kRun && !scratch;
  auto* planned = recorded && call.guide ? call.recorder.next_in(*call.guide) : nullptr;

  Place place{};
  if (call.kind == Call::kLoad) place = place_weight(lock, call, size);
  if (call.layout && (recorded || call.slab)) place = place_in_slab(lock, call, size, planned);
  if (!place.block && size <= kSmall) place = place_small(lock, call, size);
  if (!place.block && planned) place = place_sibling(lock, call, size, *planned);
  bool kept = planned ? planned->is_kept() : call.kind == Call::kCopy;
  if (!place.block && kept) place = place_kept(lock, call, size);
  if (!place.block && planned) place = place_guest(call, size, *planned);
  if (!place.block) place = place_large(lock, call, size, planned);

  Block& block = *place.block;
  size_t index = recorded ? call.recorder.allocated(call.record, size) : kUnrecorded;
  char* pointer = block.insert({place.offset, size, call.id, index});
  if (block.use == Block::kShared)
    block.entry = index_of(block).emplace(block.largest_gap(), &block);
  highest_need_ = std::max(highest_need_, allocated_ += size);
  block.account->allocated += size;
  if (!scratch || call.kind == Call::kLoad)
    call.record.peak = std::max<size_t>(call.record.peak, call.allocated += size);
  return pointer;
}

Pool::Place Pool::place_weight(Lock& lock, Call& call, size_t size) {
  auto& blocks = call.weight_blocks;
  // Older blocks are nearly full, and searching them all would be quadratic.
  for (size_t i = less(blocks.size(), 16); i < blocks.size(); ++i)
    if (auto offset = blocks[i]->best_fit(size)) return {blocks[i], *offset};
  size_t most =
      std::min<size_t>(pages(less(call.expected_weights, call.allocated)), kLargestSharedBlock);
  size_t preferred = best_block_size(size, most);
  Block* block = reuse_or_grow(lock, call, size, preferred);
  block->use = Block::kWeights;
  block->held_by_call = true;
  blocks.push_back(block);
  return {block, 0};
}

Pool::Place Pool::place_in_slab(Lock& lock, Call& call, size_t size,
                                const Layout::Tensor* planned) {
  const Layout& layout = *call.layout;
  if (planned && planned->is_kept()) return {};
  bool as_planned = planned && size <= planned->size;
  // The slab waits for the first large tensor, which shows whether the layout holds: a need can
  // depend on an input's values.
  if (as_planned && !call.tried_slab && (planned->size > kSmall || layout.largest <= kSmall))
    take_slab(lock, call, size < planned->size * (call.overlapped ? kNearlyAsLarge : 1));
  if (!call.slab) {
    call.outgrew_layout |= !as_planned;
    return {};
  }
  if (as_planned && call.slab->is_clear(planned->offset, size)) return {call.slab, planned->offset};
  // A tensor that the layout did not foresee may be one that is kept, and would pin the whole slab.
  if (as_planned || layout.kept == 0)
    if (auto offset = call.slab->best_fit(size)) return {call.slab, *offset};
  call.outgrew_layout = true;
  if (call.slab->tensors.empty()) release_slab(call);
  return {};
}

void Pool::take_slab(Lock& lock, Call& call, bool is_smaller) {
  call.tried_slab = true;
  const Layout& layout = *call.layout;
  size_t size = pages(layout.size);
  // A larger block will do, if it leaves room for what the run keeps.
  uint64_t room = less(std::min(call.account().room(), supply_.process_room()), pages(layout.kept));
  size_t most =
      std::max<size_t>(less(ceiling(), allocated_ + layout.kept), pages(size * (1 + kSlack)));
  if (call.overlapped) most = std::min(most, size * kLargestSlabRatio);
  // A steady run would not give a larger block back to make way for its own, so it uses that one.
  if (!call.overlapped && call.steady_since() != kNever) most = room;
  if (size > room) return;  // the run may be far smaller than its layout, and fit without one
  call.slab = supply_.reuse(call, size, std::min(most, room));
  // A run that is smaller than its layout must not raise the peak. It is recorded instead.
  if (!call.slab && is_smaller &&
      supply_.in_use() + size + layout.kept > std::max(ceiling(), peak_))
    return call.layout.reset();  // it lives on as the guide
  if (!call.slab) call.slab = try_growing(lock, call, size).first;
  if (!call.slab) return;
  call.slab->use = Block::kSlab;
  call.slab->held_by_call = true;
}

void Pool::release_slab(Call& call) {
  call.slab->held_by_call = false;
  if (call.slab->tensors.empty()) supply_.make_idle(*call.slab);
  call.slab = nullptr;
}

Pool::Place Pool::place_in_gap(Call& call, Block::Index& shared, size_t size) {
  for (auto entry = shared.lower_bound(size); entry != shared.end(); ++entry) {
    Block& block = *entry->second;
    if (block.user != call.id && calls_.find(block.user)) continue;
    shared.erase(entry);
    block.user = call.id;
    return {&block, *block.best_fit(size)};
  }
  return {};
}

Pool::Place Pool::place_small(Lock& lock, Call& call, size_t size) {
  Place gap = place_in_gap(call, call.account().shared_by_small, size);
  if (gap.block) return gap;
  Block* block = reuse_or_grow(lock, call, size, kPage);
  block->use = Block::kShared;
  return {block, 0};
}

// Together they lose less to whole pages. If the caller keeps only some, others fill the gaps.
Pool::Place Pool::place_sibling(Lock& lock, Call& call, size_t size,
                                const Layout::Tensor& planned) {
  if (!planned.earlier_siblings && !planned.later_siblings) return {};
  Place gap = place_in_gap(call, call.account().shared_by_siblings, size);
  size_t count = std::min<size_t>(1 + planned.later_siblings, kLargestSharedBlock / size);
  if (gap.block || count < 2) return gap;
  Block* block = reuse_or_grow(lock, call, size, count * size);
  block->use = Block::kShared;
  return {block, 0};
}

// For an output or a bound input. A caller who holds many is likely to gather more, so the block
// grows with what the caller holds.
Pool::Place Pool::place_kept(Lock& lock, Call& call, size_t size) {
  if (size >= kWellFilled * pages(size)) return {};
  Account& account = call.account();
  Place gap = place_in_gap(call, account.shared_by_siblings, size);
  uint64_t gathered = less(account.allocated, call.model->weights + call.allocated);
  size_t preferred = best_block_size(size, std::min<size_t>(gathered / 2, kLargestSharedBlock));
  if (gap.block || preferred == pages(size)) return gap;
  Block* block = reuse_or_grow(lock, call, size, preferred);
  block->use = Block::kShared;
  return {block, 0};
}

Pool::Place Pool::place_guest(Call& call, size_t size, const Layout::Tensor& planned) {
  Block* block = planned.is_kept() ? nullptr : supply_.block_at(call.hosts.of(planned));
  if (!block || block->user != call.id || block->use != Block::kWhole) return {};
  auto offset = block->best_fit(size);
  if (!offset) return {};
  if (block->tensors.empty()) supply_.end_idleness(*block);
  return {block, *offset};
}

Pool::Place Pool::place_large(Lock& lock, Call& call, size_t size, const Layout::Tensor* planned) {
  size_t most = call.exclusive ? size : size * (1 + kSlack);
  Block* block = supply_.reuse(call, size, pages(most));
  if (!block) block = grow(lock, call, size, std::max(pages(size), most / kPage * kPage));
  block->use = Block::kWhole;
  if (planned && !planned->is_kept()) call.hosts.add(*planned, block->base);
  return {block, 0};
}

Block* Pool::reuse_or_grow(Lock& lock, Call& call, size_t least, size_t preferred) {
  Block* block = supply_.reuse(call, preferred, pages(preferred));
  return block ? block : grow(lock, call, least, pages(preferred));
}

Block* Pool::grow(Lock& lock, Call& call, size_t least, size_t preferred) {
  if (preferred > pages(least))
    if (Block* block = try_growing(lock, call, preferred).first) return block;
  auto [block, grant] = try_growing(lock, call, pages(least));
  while (supply_.evict_for(lock, call, grant))
    std::tie(block, grant) = try_growing(lock, call, pages(least));
  if (block) return block;
  if (!grant.refusal)
    throw AllocationError("hipMalloc failed with HIP error " + std::to_string(grant.status));
  grant.refusal->requested = least;
  grant.refusal->needed = call.model->weights + call.allocated + least;
  call.fail(*grant.refusal);
  throw_out_of_memory(least);
}

std::pair<Block*, Grant> Pool::try_growing(Lock& lock, Call& call, size_t size) {
  uint64_t excess = less(supply_.in_blocks() + size, std::max(ceiling(), peak_));
  supply_.give_back(lock, excess, nullptr, size, call.steady_since());
  auto result = supply_.new_block(lock, call, size);
  peak_ = std::max(peak_, supply_.in_blocks());
  return result;
}

uint64_t Pool::ceiling() const { return pages(highest_need_ * (1 + kSlack)); }

void Pool::free(Block& block, const void* pointer, Call* call) {
  size_t offset = static_cast<const char*>(pointer) - block.base;
  auto found = block.at_or_after(offset);
  bool own = call && found != block.tensors.end() && found->call == call->id;
  if (call && call->kind == Call::kRun && !own) {
    // A kernel has kept it from another run, so any run of the model may have work queued on it.
    pending_frees_.push_back({&block, offset, calls_.back()->id});
    return;
  }
  Block::Tensor tensor = remove(block, offset);
  if (own && tensor.index != kUnrecorded) call->recorder.freed(call->record, tensor.index);
  if (own && (tensor.index != kUnrecorded || call->kind != Call::kRun))
    call->allocated = less(call->allocated, tensor.size);
}

Block::Tensor Pool::remove(Block& block, size_t offset) {
  Block::Tensor tensor = block.remove(offset);
  allocated_ -= tensor.size;
  block.account->allocated -= tensor.size;
  auto& shared = index_of(block);
  if (block.use == Block::kShared) shared.erase(block.entry);
  if (!block.tensors.empty()) {
    if (block.use == Block::kShared) block.entry = shared.emplace(block.largest_gap(), &block);
  } else if (!block.held_by_call) {
    supply_.make_idle(block);
  }
  return tensor;
}

void Pool::release_blocks(Call& call) {
  for (Block* block : call.weight_blocks) {
    block->held_by_call = false;
    if (block->tensors.empty()) supply_.make_idle(*block);
  }
  if (call.kind == Call::kLoad) call.model->weights = call.allocated;

  if (!call.slab) return;
  call.outgrew_layout |= !call.slab->tensors.empty();  // it keeps what the layout has it free
  release_slab(call);
}

void Pool::end(Call& call, bool completed) {
  auto waits = [&](const PendingFree& pending) {
    return std::any_of(calls_.begin(), calls_.end(), [&](const Call* other) {
      return other->id <= pending.last_user && other->model->account == pending.block->account;
    });
  };
  auto due = std::partition(pending_frees_.begin(), pending_frees_.end(), waits);
  for (auto pending = due; pending != pending_frees_.end(); ++pending)
    remove(*pending->block, pending->offset);
  pending_frees_.erase(due, pending_frees_.end());

  if (call.kind != Call::kRun || !completed || call.record.tensors.empty()) return;
  auto& last = call.account().last_run;
  last.was_a_repeat = last.shape == call.record.shape && last.peak == call.record.peak;
  last.id = call.id, last.shape = call.record.shape, last.peak = call.record.peak;
  if (call.recorder.gave_up()) return;
  const Layout* layout = call.layout.get();
  bool outgrown = layout && call.outgrew_layout;
  // With the same shape, a smaller need came from the inputs' values, and may not come again.
  bool far_smaller = layout && 2 * call.record.peak + kPage < layout->peak &&
                     !call.record.shape.covers(layout->shape);
  if (!layout || outgrown || far_smaller)
    call.account().layouts.add(std::move(call.record), outgrown ? layout : nullptr);
}

void Pool::trim(Lock& lock, const Account& account) {
  supply_.give_back(lock, kUnlimited, &account);
  highest_need_ = peak_ = supply_.in_blocks();
}

}  // namespace ortrocm::memory
