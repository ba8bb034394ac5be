#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <future>
#include <mutex>

#include "memory.h"

namespace ortrocm {

// A thread for queries that may never return, so that their callers can give up.
// It lives as long as the process: make it with `new` and keep it.
class Worker {
 public:
  Worker();

  // Fails if the query, or one before it, is still running after `patience`.
  Memory ask(std::packaged_task<Memory()> query, std::chrono::milliseconds patience);

  bool busy() const { return busy_; }

 private:
  void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::packaged_task<Memory()> query_;
  std::chrono::steady_clock::time_point deadline_;
  std::atomic<bool> busy_{false};
  uint64_t finished_ = 0;
};

}  // namespace ortrocm
