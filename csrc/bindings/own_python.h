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
    if (count_++ == 0) was_enabled_ = PyGC_Disable();
  }
  ~CollectorPause() {
    if (--count_ == 0 && was_enabled_) PyGC_Enable();
  }
  CollectorPause(const CollectorPause&) = delete;

 private:
  static inline int count_ = 0;
  static inline bool was_enabled_ = false;
};

}  // namespace ortrocm
