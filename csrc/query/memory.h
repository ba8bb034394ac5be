#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace ortrocm {

// A source could not answer. The text says why.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Memory {
  uint64_t free, total;

  // Some kernels subtract without a floor, and rocm_smi passes a total of -1 through.
  bool possible() const { return total > 0 && total < (uint64_t{1} << 60) && free <= total; }

  static Memory from_free(uint64_t free, uint64_t total) {
    return checked({free, total}, free, "free");
  }
  static Memory from_used(uint64_t used, uint64_t total) {
    return checked({total - used, total}, used, "used");
  }

 private:
  static Memory checked(Memory memory, uint64_t part, const char* what) {
    if (memory.possible()) return memory;
    throw Failure("impossible answer: " + std::to_string(part) + " bytes " + what + " of " +
                  std::to_string(memory.total));
  }
};

}  // namespace ortrocm
