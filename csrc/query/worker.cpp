#include "worker.h"

#include <thread>

namespace ortrocm {

Worker::Worker() { std::thread(&Worker::serve, this).detach(); }

Memory Worker::ask(std::packaged_task<Memory()> query, std::chrono::milliseconds patience) {
  auto answer = query.get_future();
  auto deadline = std::chrono::steady_clock::now() + patience;
  auto silence = [&] {
    return Failure("no answer in " + std::to_string(patience.count()) +
                   " ms; a stopped process may hold its lock in /dev/shm");
  };
  std::unique_lock lock(mutex_);
  // Only one caller waits for a stuck query: the others see that its deadline has passed.
  while (busy_) {
    auto limit = std::min(deadline, deadline_);
    if (std::chrono::steady_clock::now() >= limit) throw silence();
    changed_.wait_until(lock, limit);
  }
  query_ = std::move(query);
  deadline_ = deadline;
  busy_ = true;
  uint64_t turn = finished_;
  lock.unlock();  // or the worker would wake only to wait for the mutex
  changed_.notify_all();
  lock.lock();
  if (!changed_.wait_until(lock, deadline, [&] { return finished_ > turn; })) throw silence();
  return answer.get();
}

void Worker::serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    changed_.wait(lock, [&] { return busy_.load(); });
    auto query = std::move(query_);
    lock.unlock();
    query();
    lock.lock();
    busy_ = false;
    ++finished_;
    lock.unlock();
    changed_.notify_all();
    lock.lock();
  }
}

}  // namespace ortrocm
