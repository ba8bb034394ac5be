#include "account.h"

namespace ortrocm::memory {

void Account::set_held(uint64_t bytes) {
  if (publish) publish(held, bytes);
  held = bytes;
  peak = std::max(peak, bytes);
}

}  // namespace ortrocm::memory
