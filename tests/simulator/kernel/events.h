// Events, on which ROCr sleeps until a GPU completes a signal. They follow kfd_events.c in
// Linux 6.12.
#pragma once

#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>

#include "kfd.h"

namespace kfd {

class Events {
 public:
  int create(kfd_ioctl_create_event_args& args);
  int destroy(kfd_ioctl_destroy_event_args& args);
  int set(kfd_ioctl_set_event_args& args) { return interrupt(args.event_id); }
  int reset(kfd_ioctl_reset_event_args& args);
  int wait(kfd_ioctl_wait_events_args& args);

  // Sets an event, as a GPU's interrupt does.
  int interrupt(uint32_t id);

 private:
  struct Event {
    bool auto_reset;
    bool signaled = false;
    uint64_t age = 1;  // grows each time the event is set
    int waiters = 0;
  };
  class Waiter;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<uint32_t, std::shared_ptr<Event>> events_;  // a waiter keeps a destroyed event alive
};

Events& events();

}  // namespace kfd
