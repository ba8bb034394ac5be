#pragma once

#include <atomic>
#include <memory>

namespace ortrocm::compiler {

// The right to compile, of which a process has one. MIGraphX can crash when it compiles on two
// threads at once, and two compiles would also spoil each other's timing of kernels.
using Turn = std::shared_ptr<void>;

// Null while another compile has it.
inline Turn take_turn() {
  static std::atomic<bool> taken = false;
  if (taken.exchange(true)) return nullptr;
  return Turn(&taken, [](void*) { taken = false; });
}

}  // namespace ortrocm::compiler
