#include "scope.h"

namespace ortrocm::guard {
namespace {

struct Scope {
  std::shared_ptr<Account> account;
  Scope* outer;
};

// A plain pointer has no destructor, so it is still valid in other libraries' exit handlers.
thread_local Scope* innermost = nullptr;

struct ThreadStart {
  void* (*function)(void*);
  void* argument;
  std::shared_ptr<Account> account;
};

void* run_session_thread(void* data) {
  std::unique_ptr<ThreadStart> start(static_cast<ThreadStart*>(data));
  enter(start->account);
  void* result = start->function(start->argument);
  leave();
  return result;
}

}  // namespace

void enter(std::shared_ptr<Account> account) {
  innermost = new Scope{std::move(account), innermost};
}

void leave() {
  std::unique_ptr<Scope> scope(innermost);
  if (scope) innermost = scope->outer;
}

const std::shared_ptr<Account>* current_account() {
  return innermost ? &innermost->account : nullptr;
}

int create_session_thread(pthread_t* thread, const pthread_attr_t* attributes,
                          void* (*start)(void*), void* argument) {
  if (!innermost) return pthread_create(thread, attributes, start, argument);
  auto* data = new ThreadStart{start, argument, innermost->account};
  int status = pthread_create(thread, attributes, run_session_thread, data);
  if (status != 0) delete data;
  return status;
}

}  // namespace ortrocm::guard
