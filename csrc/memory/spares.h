#pragma once

#include <list>
#include <memory>
#include <utility>

#include "account.h"

namespace ortrocm::memory {

// Libraries' objects that hold GPU memory and are kept only in case they are wanted again, such as
// a compiled program for another shape. Like idle blocks, they go before a request is refused.
// Hold the lock to use this, but not to drop what it returns: that calls the driver.
class Spares {
 public:
  using Object = std::shared_ptr<void>;

  // Adds the object, or makes it the most recently used.
  void touch(const Account& account, const Object& object) {
    remove(object);
    spares_.emplace_back(&account, object);
  }

  void remove(const Object& object) {
    spares_.remove_if([&](const auto& spare) { return spare.second == object; });
  }

  // The least recently used one that nobody else holds, or null. With an account, only its own.
  Object take(const Account* only) {
    for (auto spare = spares_.begin(); spare != spares_.end(); ++spare) {
      if ((only && spare->first != only) || spare->second.use_count() > 1) continue;
      Object object = std::move(spare->second);
      spares_.erase(spare);
      return object;
    }
    return nullptr;
  }

 private:
  std::list<std::pair<const Account*, Object>> spares_;
};

}  // namespace ortrocm::memory
