// Records a run, and finds each of its tensors in the layout of an earlier one.
//
// Counting tensors would not find them: kernels take workspaces for some shapes only, or only the
// first time that they see one. So a run is cut into steps. Each free ends one, unless it undoes
// the step's latest allocation, as that of a workspace does.
#pragma once

#include "layout.h"

namespace ortrocm::memory {

class Recorder {
 public:
  // The tensor of `layout` that the next allocation corresponds to; null if there is none.
  const Layout::Tensor* next_in(const Layout& layout) {
    const auto& tensors = layout.tensors;
    while (cursor_ < tensors.size() && tensors[cursor_].step < step_) ++cursor_;
    bool found = cursor_ < tensors.size() && tensors[cursor_].step == step_;
    return found ? &tensors[cursor_++] : nullptr;
  }

  // Returns the tensor's index.
  size_t allocated(Layout& record, size_t size) {
    size_t index = record.tensors.size();
    pairs_ += alive_++;
    gave_up_ |= index == Layout::kMostTensors || pairs_ > Layout::kMostPairs;
    if (gave_up_) return index;
    record.tensors.push_back({size, step_});
    return alive_in_step_.emplace_back(index);
  }

  void freed(Layout& record, size_t index) {
    if (gave_up_) return;
    --alive_;
    record.tensors[index].freed_at = record.tensors.size();
    if (!alive_in_step_.empty() && alive_in_step_.back() == index) return alive_in_step_.pop_back();
    alive_in_step_.clear();
    ++step_;
  }

  // On a run that is too long to lay out, as one with a Loop can be.
  bool gave_up() const { return gave_up_; }

 private:
  size_t step_ = 0, cursor_ = 0, alive_ = 0, pairs_ = 0;
  bool gave_up_ = false;
  std::vector<size_t> alive_in_step_;
};

}  // namespace ortrocm::memory
