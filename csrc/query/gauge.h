#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "counter.h"
#include "memory.h"

namespace ortrocm {

using Counters = std::vector<std::shared_ptr<Counter>>;

// Another bound on free memory: `base`, plus some counters, minus others.
struct Ceiling {
  uint64_t base;
  Counters plus, minus;

  uint64_t read() const {
    uint64_t room = base, taken = 0;
    for (const auto& counter : plus) room += counter->read();
    for (const auto& counter : minus) taken += counter->read();
    return room - std::min(room, taken);
  }
};

// The kernel's view of one GPU's memory. Python chooses the files; the allocator reads them without
// it.
struct Gauge {
  uint64_t size;
  std::shared_ptr<Counter> used;
  uint64_t largest_total;
  std::vector<Ceiling> ceilings;

  Memory read() const { return bound(Memory::from_used(used->read(), size)); }

  // A library's figure, lowered to what the kernel leaves.
  Memory lowered(Memory reported) const {
    Memory memory = bound(reported);
    // With a far larger total, HIP uses a pool that this gauge does not count.
    if (memory.total <= size + size / 2) memory.free = std::min(memory.free, read().free);
    return memory;
  }

  Memory bound(Memory memory) const {
    memory.total = std::min(memory.total, largest_total);
    memory.free = std::min(memory.free, memory.total);
    for (const auto& ceiling : ceilings) memory.free = std::min(memory.free, ceiling.read());
    return memory;
  }
};

}  // namespace ortrocm
