#include "books.h"

#include <endian.h>
#include <pthread.h>
#include <unistd.h>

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

// A write and not a mapping, which would raise SIGBUS if someone truncated the file.
void write_notice(Account& account) {
  uint64_t held = htole64(account.published = account.held.load());
  if (account.notice.file < 0) return;
  [[maybe_unused]] auto size = pwrite(account.notice.file, &held, 8, account.notice.offset);
}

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
  if (account.notice.at_once) write_notice(account);
  allocations.emplace(pointer, std::move(allocation));
}

std::optional<Allocation> strike(void* pointer) {
  std::lock_guard lock(mutex);
  auto entry = allocations.extract(pointer);
  if (!entry) return std::nullopt;
  Account& account = *entry.mapped().account;
  account.held -= entry.mapped().size;
  if (account.notice.at_once) write_notice(account);
  return std::move(entry.mapped());
}

void set_notice(Account& account, Notice notice) {
  std::lock_guard lock(mutex);
  account.notice = notice;
}

void publish(Account& account) {
  if (account.published == account.held) return;
  std::lock_guard lock(mutex);
  write_notice(account);
}

}  // namespace ortrocm::guard
