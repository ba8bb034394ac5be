#include "books.h"

#include <pthread.h>

#include <mutex>
#include <unordered_map>

namespace ortrocm::guard {
namespace {

// Never held during a HIP call.
std::mutex mutex;

// Never destroyed: libraries go on freeing memory while the process exits.
auto& allocations = *new std::unordered_map<void*, Allocation>;

[[maybe_unused]] const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

bool book(Account& account, uint64_t size) {
  std::lock_guard lock(mutex);
  if (size > account.room()) return false;
  account.own.booked += size;
  account.shared->booked += size;
  return true;
}

void cancel(Account& account, uint64_t size) {
  account.own.booked -= size;
  account.shared->booked -= size;
}

void record(void* pointer, Allocation allocation) {
  Account& account = *allocation.account;
  std::lock_guard lock(mutex);
  // HIP has given the address out again, so it was freed by a library that the guard does not see.
  if (auto stale = allocations.extract(pointer)) {
    stale.mapped().account->held -= stale.mapped().size;
    cancel(*stale.mapped().account, stale.mapped().size);
  }
  account.peak = std::max<uint64_t>(account.peak, account.held += allocation.size);
  allocations.emplace(pointer, std::move(allocation));
}

std::optional<Allocation> strike(void* pointer) {
  std::lock_guard lock(mutex);
  auto entry = allocations.extract(pointer);
  if (!entry) return std::nullopt;
  entry.mapped().account->held -= entry.mapped().size;
  return std::move(entry.mapped());
}

}  // namespace ortrocm::guard
