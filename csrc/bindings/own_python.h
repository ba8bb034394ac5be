// Keeps the program's own Python, its finalizers and log handlers, out of places where it could
// hang.
#pragma once

#include "bindings.h"

namespace ortrocm {

// Whether this thread's Python works for a caller who waits on another thread, perhaps with locks
// held that a log handler wants. ortrocm/postponed_log.py then leaves the records to that caller.
inline thread_local bool works_for_another_thread = false;

// While one lasts, the garbage collector runs no finalizer. Hold the GIL to make or destroy one.
class CollectorPause {
 public:
  CollectorPause() {
    ++mine_;
    if (count_++ == 0) was_enabled_ = PyGC_Disable();
  }
  ~CollectorPause() {
    --mine_;
    if (--count_ == 0 && was_enabled_) PyGC_Enable();
  }
  CollectorPause(const CollectorPause&) = delete;

  // A forked child has none of the other threads, whose pauses would never end.
  static void after_fork() {
    if (std::exchange(count_, mine_) > 0 && mine_ == 0 && was_enabled_) PyGC_Enable();
  }

 private:
  static inline thread_local int mine_ = 0;
  static inline int count_ = 0;
  static inline bool was_enabled_ = false;
};

}  // namespace ortrocm
