#include "library_memory.h"

#include "../vendor_api.h"
#include "gpu.h"

namespace ortrocm::memory {

int LibraryMemory::allocate(Lock& lock, Call& call, void** pointer, size_t size,
                            const std::function<int()>& allocate, Tally tally) {
  Supply& supply = call.model->gpu.supply;
  Account& account = call.account();
  uint64_t charge = round_up(std::min<uint64_t>(size, kUnlimited / 4), kPage);
  Grant grant = supply.book(lock, call, charge, allocate);
  while (supply.evict_for(lock, call, grant)) grant = supply.book(lock, call, charge, allocate);
  if (grant.refusal) grant.refusal->requested = size;
  call.set_refusal(grant.refusal);
  if (grant.status != hip_api::kSuccess) return grant.status;

  // HIP has given the address out again, so it was freed by a library that the hooks do not see.
  if (auto stale = untrack(*pointer)) stale->supply->refund(*stale->account, stale->size);

  // The driver aligns each page to its size, so a small allocation's address tells its page.
  auto start = reinterpret_cast<uintptr_t>(*pointer);
  if (size < kPage) start -= start % kPage;
  Pages pages{&supply, call.model->account, charge, 0, std::move(tally), {}};
  if (pages_.count(start)) {
    supply.refund(account, charge);
  } else if (call.kind != Call::kLoad) {
    call.taken_by_libraries += charge;
    pages.keeper = call.model;
  }
  track(*pointer, start, std::move(pages));
  return grant.status;
}

int LibraryMemory::free(Lock& lock, void* pointer, const std::function<int()>& free) {
  auto tracked = starts_.find(pointer);
  uintptr_t start = tracked == starts_.end() ? 0 : tracked->second;
  // First, because another thread may get the same address as soon as it is free.
  auto emptied = untrack(pointer);
  int status = lock.released(free);
  if (!emptied) return status;
  if (status != hip_api::kSuccess) {
    track(pointer, start, *emptied);
    return status;
  }
  emptied->supply->refund(*emptied->account, emptied->size);
  return status;
}

void LibraryMemory::take_out_of_tally(void* pointer) {
  Pages& pages = pages_.at(starts_.at(pointer));
  if (Tally tally = std::exchange(pages.tally, nullptr)) *tally -= pages.size;
}

void LibraryMemory::Pages::count(int64_t change) const {
  account->set_held(account->held + change);
  if (tally) *tally += change;
  if (auto model = keeper.lock()) model->kept_by_libraries += change;
}

void LibraryMemory::track(void* pointer, uintptr_t start, Pages pages) {
  auto [entry, is_new] = pages_.emplace(start, pages);
  if (is_new) pages.count(pages.size);
  ++entry->second.allocations;
  starts_[pointer] = start;
}

// Returns the pages if they are now empty. They count against the limits until they are refunded.
std::optional<LibraryMemory::Pages> LibraryMemory::untrack(void* pointer) {
  auto start = starts_.extract(pointer);
  if (!start || --pages_.at(start.mapped()).allocations > 0) return std::nullopt;
  Pages pages = std::move(pages_.extract(start.mapped()).mapped());
  pages.count(-static_cast<int64_t>(pages.size));
  return pages;
}

}  // namespace ortrocm::memory
