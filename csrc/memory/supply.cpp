#include "supply.h"

#include "../vendor_api.h"

namespace ortrocm::memory {

Grant Supply::book(Lock& lock, const Call& call, uint64_t size,
                   const std::function<int()>& allocate) {
  Account& account = call.account();
  auto refuse = [&](Refusal::Cause cause) {
    return Grant{hip_api::kOutOfMemory, Refusal{cause, size, account.held}};
  };
  // For the headroom, idle blocks go only once, since other threads may go on making them.
  for (bool idle_may_go = true, spares_may_go = true;;) {
    if (auto cause = make_room(lock, account, size)) {
      if (drop_spare(lock, cause == Refusal::kSessionLimit ? &account : nullptr)) continue;
      return refuse(*cause);
    }
    account.budget.booked += size;
    process.booked += size;
    requested_ += size;
    // Other threads' requests may not show in the driver's figure yet.
    uint64_t wanted = requested_;
    Room room = account.sharing ? room_for(lock, account) : Room{wanted, wanted, wanted};
    uint64_t missing = less(wanted, room.at_most);
    uint64_t of_headroom = missing ? 0 : less(wanted, room.before_headroom);
    if (of_headroom && ((idle_may_go && idle_bytes_) || (spares_may_go && spares.any()))) {
      requested_ -= size;
      refund(account, size);
      if (std::exchange(idle_may_go, false))
        give_back(lock, of_headroom, nullptr, size, call.steady_since());
      else
        spares_may_go = drop_spare(lock, nullptr, false);
      continue;
    }
    int status = missing ? hip_api::kOutOfMemory : lock.released(allocate);
    requested_ -= size;
    if (status == hip_api::kSuccess) return {status};
    refund(account, size);
    if (status != hip_api::kOutOfMemory) return {status};
    // When the driver itself refuses, there is no telling how much is missing.
    if (!reclaim(lock, missing ? missing : idle_bytes_ + releasing_, nullptr, size) &&
        !drop_spare(lock, nullptr))
      return refuse(Refusal::kGpuFull);
  }
}

void Supply::refund(Account& account, uint64_t size) {
  ensure(size <= account.budget.booked && size <= process.booked, "only booked bytes are refunded");
  account.budget.booked -= size;
  process.booked -= size;
}

// Returns the limit that leaves too little, if one does.
std::optional<Refusal::Cause> Supply::make_room(Lock& lock, Account& account, uint64_t size) {
  for (;;) {
    if (uint64_t excess = less(account.budget.booked + size, account.budget.limit)) {
      if (!reclaim(lock, excess, &account, size)) return Refusal::kSessionLimit;
    } else if ((excess = less(process.booked + size, process.limit))) {
      if (!reclaim(lock, excess, nullptr, size)) return Refusal::kProcessLimit;
    } else {
      return std::nullopt;
    }
  }
}

Room Supply::room_for(Lock& lock, const Account& account) {
  constexpr uint64_t kUnknown = kUnlimited / 2;
  const auto& sharing = account.sharing;
  auto [free, bookings] = lock.released([&] {
    Free free = driver_.free_bytes();
    return std::pair(free, free.likely && sharing ? sharing->others_bookings() : 0);
  });
  uint64_t likely = less(free.likely.value_or(kUnknown), bookings);
  if (!sharing) return {kUnknown, likely, likely};
  // The driver knows nothing of bookings, so where there are any, HIP's figure has to do.
  uint64_t at_most = bookings ? likely : free.counted.value_or(kUnknown);
  // The share is of what this process found, or the headroom would shrink as the process grew.
  uint64_t taken = process.booked - requested_;
  auto found = static_cast<double>(likely + taken);
  auto headroom = std::min<uint64_t>(sharing->largest_headroom, found * sharing->headroom_share);
  uint64_t reserved = less(reservation, taken);
  return {std::max(at_most, reserved), std::max(likely, reserved),
          std::max(less(likely, headroom), reserved)};
}

// False if idle blocks cannot make up the bytes. They are then left in place.
bool Supply::reclaim(Lock& lock, uint64_t bytes, const Account* only, size_t wanted) {
  uint64_t idle = only ? only->idle : idle_bytes_;
  if (bytes == 0 || bytes > idle + releasing_) return false;
  if (bytes <= idle) {
    give_back(lock, bytes, only, wanted);
    return true;
  }
  lock.released([&] {
    driver_.blocking([&] {
      Lock waiting;
      progress.wait(waiting, [&] { return releasing_ == 0; });
    });
  });
  return true;
}

uint64_t Supply::shared_room(Lock& lock, const Account& account, uint64_t Room::* figure) {
  uint64_t free = room_for(lock, account).*figure;
  return std::min(process_room(), free + idle_bytes_);
}

// A load or a bind holds the GIL, and can simply be tried again. A refused run loses its model.
bool Supply::evict_for(Lock& lock, const Call& call, const Grant& grant) {
  if (call.kind != Call::kRun || !grant.refusal || grant.refusal->cause == Refusal::kSessionLimit)
    return false;
  if (!call.evicts) return false;
  uint64_t missing = less(grant.refusal->requested, shared_room(lock, call.account()));
  return missing && lock.released([&] { return driver_.evict(missing); });
}

std::pair<Block*, Grant> Supply::new_block(Lock& lock, const Call& call, size_t size) {
  void* pointer = nullptr;
  Account& account = call.account();
  Grant grant = book(lock, call, size, [&] { return driver_.allocate(&pointer, size); });
  if (grant.status != hip_api::kSuccess) return {nullptr, grant};
  account.set_held(account.held + size);
  in_blocks_ += size;
  Block& block = blocks_[static_cast<char*>(pointer)];
  block.base = static_cast<char*>(pointer);
  block.size = size;
  block.account = call.model->account;
  block.user = call.id;
  return {&block, grant};
}

Block* Supply::reuse(const Call& call, size_t least, size_t most) {
  Account& account = call.account();
  for (auto entry = idle_.lower_bound(least); entry != idle_.end() && entry->first <= most;
       ++entry) {
    Block& block = *entry->second;
    if (block.user != call.id && calls_.find(block.user)) continue;
    Account& owner = *block.account;
    // What a session has booked stays its own: nobody has checked that the GPU has as much again.
    if (&owner != &account && (owner.has_booking || block.size > account.budget.room())) continue;
    end_idleness(block);
    if (&owner != &account) {
      owner.budget.booked -= block.size;
      owner.set_held(owner.held - block.size);
      account.budget.booked += block.size;
      account.set_held(account.held + block.size);
      block.account = call.model->account;
    }
    block.user = call.id;
    return &block;
  }
  return nullptr;
}

void Supply::make_idle(Block& block) {
  block.entry = idle_.emplace(block.size, &block);
  block.account->idle += block.size;
  idle_bytes_ += block.size;
}

void Supply::end_idleness(Block& block) {
  idle_.erase(block.entry);
  block.account->idle -= block.size;
  idle_bytes_ -= block.size;
}

Block* Supply::block_at(const void* pointer) {
  auto address = static_cast<const char*>(pointer);
  auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return nullptr;
  Block& block = (--after)->second;
  return address < block.base + block.size ? &block : nullptr;
}

// hipFree waits for every stream, so the stream rule lets any idle block go.
void Supply::give_back(Lock& lock, uint64_t bytes, const Account* only, size_t wanted,
                       CallId stay_since) {
  std::vector<Block*> chosen;
  auto choose = [&](auto entry, auto end) {
    for (; entry != end && bytes > 0; ++entry) {
      if (only && entry->second->account.get() != only) continue;
      if (entry->second->user >= stay_since) continue;
      chosen.push_back(entry->second);
      bytes = less(bytes, entry->first);
    }
  };
  auto larger = std::make_reverse_iterator(idle_.lower_bound(wanted));
  choose(larger, idle_.rend());
  choose(idle_.rbegin(), larger);
  release(lock, chosen);
}

void Supply::give_back_resting(Lock& lock) {
  std::vector<Block*> chosen;
  for (auto [size, block] : idle_)
    if (block->account->resting) chosen.push_back(block);
  release(lock, chosen);
}

bool Supply::drop_spare(Lock& lock, const Account* only, bool even_lasting, bool for_idleness) {
  auto spare = spares.take(only, false, for_idleness);
  if (!spare && even_lasting) spare = spares.take(only, true, for_idleness);
  if (!spare) return false;
  lock.released([&] { driver_.blocking([&] { spare.reset(); }); });
  return true;
}

void Supply::fit_spares(Lock& lock, const Account& account) {
  if (!spares.any()) return;
  uint64_t free = room_for(lock, account).likely + idle_bytes_;
  auto excess = spares.take_excess(free, process.limit != kUnlimited);
  if (!excess.empty()) lock.released([&] { driver_.blocking([&] { excess.clear(); }); });
}

void Supply::release(Lock& lock, const std::vector<Block*>& blocks) {
  if (blocks.empty()) return;
  // They leave the index first: the driver may give an address out again as soon as it is free.
  // Until it has them back they count against the limits.
  std::vector<Block> leaving;
  for (Block* block : blocks) {
    end_idleness(*block);
    in_blocks_ -= block->size;
    releasing_ += block->size;
    block->account->set_held(block->account->held - block->size);
    leaving.push_back(std::move(blocks_.extract(block->base).mapped()));
  }
  lock.released([&] {
    driver_.blocking([&] {
      for (const Block& block : leaving) driver_.free(block.base);
      Lock relock;
      for (const Block& block : leaving) {
        refund(*block.account, block.size);
        releasing_ -= block.size;
      }
      progress.notify_all();
    });
  });
}

}  // namespace ortrocm::memory
