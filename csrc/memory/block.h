#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "account.h"
#include "lock.h"

namespace ortrocm::memory {

// One allocation from the driver, and the tensors in it.
struct Block {
  enum Use {
    kWhole,    // one large tensor, or its guests
    kShared,   // small tensors, or siblings and outputs
    kSlab,     // one run's tensors, by a layout
    kWeights,  // what a model allocates while it loads
  };
  struct Tensor {
    size_t offset, size;
    CallId call;   // that allocated it
    size_t index;  // in that call's record

    size_t end() const { return offset + size; }
  };
  struct Gap {
    size_t offset, size;
  };
  using Index = std::multimap<size_t, Block*>;

  char* base;
  size_t size;
  std::shared_ptr<Account> account;
  Use use = kWhole;
  // The stream rule: while this call runs, its stream may still be using the gaps.
  CallId user = 0;
  bool held_by_call = false;    // that call will use it again, even if it is empty now
  std::vector<Tensor> tensors;  // by offset
  Index::iterator entry;        // among the idle blocks, or its account's shared ones

  std::vector<Tensor>::iterator at_or_after(size_t offset) {
    return std::partition_point(tensors.begin(), tensors.end(),
                                [&](const Tensor& tensor) { return tensor.offset < offset; });
  }

  bool is_clear(size_t offset, size_t bytes) {
    auto next = at_or_after(offset + bytes);
    return offset + bytes <= size && (next == tensors.begin() || next[-1].end() <= offset);
  }

  char* insert(const Tensor& tensor) {
    ensure(is_clear(tensor.offset, tensor.size), "a new tensor overlaps no other");
    tensors.insert(at_or_after(tensor.offset), tensor);
    return base + tensor.offset;
  }

  Tensor remove(size_t offset) {
    auto found = at_or_after(offset);
    ensure(found != tensors.end() && found->offset == offset, "a freed tensor was allocated");
    Tensor tensor = *found;
    tensors.erase(found);
    return tensor;
  }

  // The offset of the smallest gap that takes this many bytes.
  std::optional<size_t> best_fit(size_t bytes) const {
    std::optional<Gap> best;
    for_each_gap([&](Gap gap) {
      if (gap.size >= bytes && (!best || gap.size < best->size)) best = gap;
    });
    return best ? std::optional(best->offset) : std::nullopt;
  }

  size_t largest_gap() const {
    size_t largest = 0;
    for_each_gap([&](Gap gap) { largest = std::max(largest, gap.size); });
    return largest;
  }

 private:
  template <class Visit>
  void for_each_gap(Visit visit) const {
    size_t offset = 0;
    for (const Tensor& tensor : tensors) {
      visit(Gap{offset, tensor.offset - offset});
      offset = tensor.end();
    }
    visit(Gap{offset, size - offset});
  }
};

}  // namespace ortrocm::memory
