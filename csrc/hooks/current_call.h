// Which call a thread is in.
#pragma once

#include <pthread.h>

#include <utility>

#include "../memory/call.h"

namespace ortrocm::hooks {

// Null outside any call. A plain pointer has no destructor, so it is valid in exit handlers too.
inline thread_local memory::Call* current_call = nullptr;

// Whether a library has called in through a hook, and so may be holding locks of its own.
inline thread_local bool inside_library = false;

// Gives a variable a value until the end of the scope.
template <class T>
class Scoped {
 public:
  Scoped(T& variable, T value) : variable_(variable), outer_(std::exchange(variable, value)) {}
  ~Scoped() { variable_ = outer_; }
  Scoped(const Scoped&) = delete;

 private:
  T& variable_;
  T outer_;
};

// Returns a library's status. If that is a failure, it is recorded on the current call's model.
int record_failure(int status, memory::Step step);

// pthread_create, for threads that work for their creator's model all their life.
int create_worker_thread(pthread_t* thread, const pthread_attr_t* attributes, void* (*start)(void*),
                         void* argument);

}  // namespace ortrocm::hooks
