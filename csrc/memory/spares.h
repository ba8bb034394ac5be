#pragma once

#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "account.h"

namespace ortrocm::memory {

// Libraries' objects that hold GPU memory and are kept only in case they are wanted again, such as
// a compiled program for another shape. Like idle blocks, they go before a request is refused.
// Hold the lock to use this, but not to drop what it returns: that calls the driver.
class Spares {
 public:
  using Object = std::shared_ptr<void>;

  // What an object holds of its own.
  struct Cost {
    Tally gpu;
    uint64_t host;
    bool irreplaceable = false;  // making it again takes long, so idleness alone does not drop it
  };

  // What those that are not in use may hold together.
  struct {
    double share_of_free = 1;  // of what the GPU would have free without them
    uint64_t host = kUnlimited;
  } allowance;

  // Adds the object, or makes it the most recently used. A `lasting` one is known to be wanted, so
  // it outlasts trimming and the allowance, and gives way only to a request that would be refused.
  void touch(const Account& account, const Object& object, Cost cost, bool lasting) {
    remove(object);
    spares_.push_back({&account, object, std::move(cost), lasting});
  }

  void remove(const Object& object) {
    spares_.remove_if([&](const Spare& spare) { return spare.object == object; });
  }

  bool any() const { return !spares_.empty(); }

  // The least recently used one that nobody else holds, or null. With an account, only its own.
  Object take(const Account* only, bool lasting, bool for_idleness) {
    for (auto spare = spares_.begin(); spare != spares_.end(); ++spare) {
      if ((only && spare->account != only) || spare->in_use()) continue;
      if (spare->lasting != lasting || (for_idleness && spare->cost.irreplaceable)) continue;
      Object object = std::move(spare->object);
      spares_.erase(spare);
      return object;
    }
    return nullptr;
  }

  // Those that the allowance does not cover, once the more recently used have had their part.
  // Under a session's or the process's limit, that limit takes the place of the GPU's share.
  std::vector<Object> take_excess(uint64_t free, bool process_has_limit) {
    auto of_share = [&](const Spare& spare) {
      bool has_limit = process_has_limit || spare.account->budget.limit != kUnlimited;
      return has_limit || spare.in_use() || spare.lasting ? 0 : *spare.cost.gpu;
    };
    for (const Spare& spare : spares_) free += of_share(spare);
    uint64_t gpu = free * allowance.share_of_free, host = allowance.host;
    std::vector<Object> excess;
    for (auto spare = spares_.rbegin(); spare != spares_.rend(); ++spare) {
      if (spare->in_use() || spare->lasting) continue;
      if (of_share(*spare) <= gpu && spare->cost.host <= host)
        gpu -= of_share(*spare), host -= spare->cost.host;
      else
        excess.push_back(std::move(spare->object));
    }
    remove(nullptr);
    return excess;
  }

 private:
  struct Spare {
    const Account* account;
    Object object;
    Cost cost;
    bool lasting;

    bool in_use() const { return object.use_count() > 1; }
  };

  std::list<Spare> spares_;
};

}  // namespace ortrocm::memory
