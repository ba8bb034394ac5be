#include "account.h"

#include <endian.h>
#include <unistd.h>

namespace ortrocm::memory {

void Account::set_reserved(uint64_t bytes) {
  reserved = bytes;
  peak = std::max(peak, bytes);
  if (claim_file < 0) return;
  // A write and not a mapping, which would raise SIGBUS if someone truncated the file.
  uint64_t held = htole64(bytes);
  [[maybe_unused]] auto written = pwrite(claim_file, &held, sizeof held, claim_offset);
}

}  // namespace ortrocm::memory
