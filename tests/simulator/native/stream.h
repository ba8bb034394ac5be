// A HIP stream. It has no thread: its work is done by whoever waits for it.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>

class Stream : public std::enable_shared_from_this<Stream> {
 public:
  using Work = std::function<void()>;

  // A place in a stream, which is what an event records.
  struct Mark {
    std::shared_ptr<Stream> stream;
    uint64_t position = 0;

    bool reached() const { return !stream || stream->done() >= position; }
    void wait() const {
      if (stream) stream->run_until(position);
    }
    // Asking again and again is a way to wait, so each refusal does one piece of the work.
    bool poll() const {
      if (reached()) return true;
      stream->run_until(std::min(position, stream->done() + 1));
      return false;
    }
  };

  Stream(int ordinal, bool blocking) : ordinal(ordinal), blocking(blocking) {}

  void push(Work work) {
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    ++pushed_;
  }

  // Later work starts only once the mark is reached.
  void follow(Mark mark) {
    if (!mark.reached()) push([mark] { mark.wait(); });
  }

  Mark end() {
    std::lock_guard lock(mutex_);
    return {shared_from_this(), pushed_};
  }

  const int ordinal;
  const bool blocking;  // it takes turns with the null stream

 private:
  uint64_t done() {
    std::lock_guard lock(mutex_);
    return done_;
  }

  // No lock is held during the work, which may be a callback or a wait for another stream.
  void run_until(uint64_t position) {
    std::unique_lock lock(mutex_);
    while (true) {
      progress_.wait(lock, [&] { return done_ >= position || !running_; });
      if (done_ >= position) return;
      Work work = std::move(queue_.front());
      queue_.pop_front();
      running_ = true;
      lock.unlock();
      work();
      work = nullptr;
      lock.lock();
      running_ = false;
      ++done_;
      progress_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable progress_;
  std::deque<Work> queue_;
  uint64_t pushed_ = 0, done_ = 0;
  bool running_ = false;
};
