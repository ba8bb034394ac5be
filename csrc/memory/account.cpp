#include "account.h"

namespace ortrocm::memory {

void Account::set_reserved(uint64_t bytes) {
  if (publish) publish(reserved, bytes);
  reserved = bytes;
  peak = std::max(peak, bytes);
}

}  // namespace ortrocm::memory
