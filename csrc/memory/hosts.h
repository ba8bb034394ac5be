// For a run with no slab: which block stands in for each part of its guide's layout.
//
// Tensors whose places in a layout overlap are never alive together. So the block of a large
// tensor can host the later ones that lie within its place, and they need no blocks of their own.
#pragma once

#include <map>

#include "layout.h"

namespace ortrocm::memory {

class Hosts {
 public:
  // By its address, since an idle block can go back to the driver at any time.
  void add(const Layout::Tensor& planned, const void* block) {
    auto first = hosts_.upper_bound(planned.offset), last = first;
    while (last != hosts_.end() && last->second.offset < planned.end()) ++last;
    hosts_.erase(first, last);
    hosts_[planned.end()] = {planned.offset, block};
  }

  // Null if there is none.
  const void* of(const Layout::Tensor& planned) const {
    auto host = hosts_.lower_bound(planned.end());
    bool found = host != hosts_.end() && host->second.offset <= planned.offset;
    return found ? host->second.block : nullptr;
  }

 private:
  struct Host {
    size_t offset;
    const void* block;
  };

  std::map<size_t, Host> hosts_;  // by the end of their places, which do not overlap
};

}  // namespace ortrocm::memory
