#include "account.h"

#include <utility>

namespace ortrocm::memory {

static uint64_t held_by_all = 0, peak_of_all = 0;

uint64_t restart_peak() { return std::exchange(peak_of_all, held_by_all); }

void Account::set_held(uint64_t bytes) {
  held_by_all += bytes - held;
  peak_of_all = std::max(peak_of_all, held_by_all);
  if (publish) publish(held, bytes);
  held = bytes;
  peak = std::max(peak, bytes);
}

}  // namespace ortrocm::memory
