// A driver that hands out bare addresses, and keeps books of its own on how they are used.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "check.h"
#include "memory/driver.h"
#include "memory/lock.h"
#include "vendor_api.h"

using namespace ortrocm::memory;

constexpr size_t kMiB = size_t{1} << 20;

class CheckedDriver : public Driver {
 public:
  using Stream = uint64_t;  // 0 is none

  // Set these, and read the figures, while no other thread runs.
  size_t capacity = size_t{1} << 40;
  size_t failing_call = 0;  // this call, if it is an allocation, returns `failure`
  int failure = ortrocm::hip_api::kOutOfMemory;
  bool can_synchronize = true, has_threads = false;
  size_t held = 0, peak = 0, calls = 0;

  // The lowest address that is clear, so that a freed one soon comes again.
  int allocate(void** pointer, size_t size) override {
    auto lock = enter();
    if (++calls == failing_call) return failure;
    if (size > capacity - held) return ortrocm::hip_api::kOutOfMemory;
    CHECK(size > 0 && size % kPage == 0);
    uintptr_t start = kPage;
    for (auto [first, end] : blocks_) {
      if (start + size <= first) break;
      start = end;
    }
    blocks_[start] = start + size;
    peak = std::max(peak, held += size);
    *pointer = reinterpret_cast<void*>(start);
    return ortrocm::hip_api::kSuccess;
  }

  // Like hipFree, it waits for every stream.
  void free(void* pointer) override {
    auto lock = enter();
    auto block = blocks_.extract(reinterpret_cast<uintptr_t>(pointer));
    CHECK(block);
    bool frees_a_live_tensor = overlaps(tensors_, block.key(), block.mapped());
    CHECK(!frees_a_live_tensor);
    held -= block.mapped() - block.key();
    ++calls;
    queued_.clear();
  }

  bool synchronize() override {
    auto lock = enter();
    if (can_synchronize) queued_.clear();
    return can_synchronize;
  }

  Free free_bytes() override {
    auto lock = enter();
    return {capacity - held, capacity - held};
  }

  void tensor_allocated(Stream stream, void* pointer, size_t size) {
    std::lock_guard lock(mutex_);
    auto start = reinterpret_cast<uintptr_t>(pointer), end = start + size;
    CHECK(start % 256 == 0);
    auto block = blocks_.upper_bound(start);
    CHECK(block != blocks_.begin() && end <= std::prev(block)->second);
    bool overlaps_a_live_tensor = overlaps(tensors_, start, end);
    CHECK(!overlaps_a_live_tensor);
    for (auto& [other, ranges] : queued_) {
      bool another_stream_may_still_use_it =
          other != stream && std::any_of(ranges.begin(), ranges.end(), [&](auto range) {
            return range.first < end && start < range.second;
          });
      CHECK(!another_stream_may_still_use_it);
    }
    tensors_[start] = end;
  }

  // `streams` have kernels queued that use the tensor.
  void tensor_freed(const std::vector<Stream>& streams, void* pointer) {
    std::lock_guard lock(mutex_);
    auto tensor = tensors_.extract(reinterpret_cast<uintptr_t>(pointer));
    for (Stream stream : streams) queued_[stream].emplace_back(tensor.key(), tensor.mapped());
  }

  void stream_synchronised(Stream stream) {
    std::lock_guard lock(mutex_);
    queued_.erase(stream);
  }

 private:
  using Ranges = std::map<uintptr_t, uintptr_t>;  // from start to end

  static bool overlaps(const Ranges& ranges, uintptr_t start, uintptr_t end) {
    auto after = ranges.lower_bound(end);
    return after != ranges.begin() && std::prev(after)->second > start;
  }

  std::unique_lock<std::mutex> enter() {
    if (!has_threads) {
      bool called_without_the_lock = std::unique_lock(mutex, std::try_to_lock).owns_lock();
      CHECK(called_without_the_lock);
    }
    return std::unique_lock(mutex_);
  }

  std::mutex mutex_;
  Ranges blocks_, tensors_;
  std::map<Stream, std::vector<std::pair<uintptr_t, uintptr_t>>> queued_;
};
