// Which session a thread is working for.
#pragma once

#include <pthread.h>

#include <memory>

#include "books.h"

namespace ortrocm::guard {

void enter(std::shared_ptr<Account> account);
void leave();

// Null on a thread that is not working for a session.
const std::shared_ptr<Account>* current_account();

// pthread_create, for threads that work for their creator's session all their life.
int create_session_thread(pthread_t* thread, const pthread_attr_t* attributes,
                          void* (*start)(void*), void* argument);

}  // namespace ortrocm::guard
