// One lock guards everything in this folder, for all GPUs. It is the last in the lock order
// (docs/architecture.md): while it is held, nothing calls the driver or Python, or takes another.
#pragma once

#include <pthread.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <mutex>

namespace ortrocm::memory {

// Never destroyed: libraries go on freeing memory while the process exits.
inline std::mutex& mutex = *new std::mutex;

// Signalled when a call ends, and when blocks have gone back to the driver.
inline std::condition_variable& progress = *new std::condition_variable;

inline const int fork_handlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

// A function that takes a `Lock&` may release it for a while.
struct Lock : std::unique_lock<std::mutex> {
  Lock() : unique_lock(memory::mutex) {}

  template <class Work>
  auto released(Work&& work) {
    struct Relock {
      Lock& lock;
      ~Relock() { lock.lock(); }
    } relock{*this};
    unlock();
    return work();
  }
};

// Going on with broken books could give two tensors the same memory, so this holds in every build.
inline void ensure(bool invariant, const char* what) {
  if (invariant) return;
  fprintf(stderr, "ortrocm: broken invariant: %s\n", what);
  abort();
}

}  // namespace ortrocm::memory
