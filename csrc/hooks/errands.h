#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>

namespace ortrocm::hooks {

// Lets a function on a new thread decide what this thread does.
class Errands {
 public:
  // Does all that `director` posts, until it returns. With no thread to be had, it is not called.
  void serve(const std::function<void()>& director) {
    std::thread thread;
    try {
      thread = std::thread([&] {
        director();
        send({});
      });
    } catch (const std::system_error&) {
      return;
    }
    for (Errand errand; (errand = receive()).valid();) errand();
    thread.join();
  }

  std::future<int> post(std::function<int()> work) {
    Errand errand(std::move(work));
    auto result = errand.get_future();
    send(std::move(errand));
    return result;
  }

 private:
  using Errand = std::packaged_task<int()>;  // an empty one is the last

  void send(Errand errand) {
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(errand));
    posted_.notify_one();
  }

  Errand receive() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [&] { return !queue_.empty(); });
    Errand errand = std::move(queue_.front());
    queue_.pop_front();
    return errand;
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<Errand> queue_;
};

}  // namespace ortrocm::hooks
