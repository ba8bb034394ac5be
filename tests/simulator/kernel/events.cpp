#include "events.h"

#include <algorithm>
#include <list>
#include <span>

#include "buffers.h"

namespace kfd {

// One thread's wait for one event. It is made and destroyed with the mutex held.
class Events::Waiter {
 public:
  Waiter(std::shared_ptr<Event> event, kfd_event_data& data)
      : event_(std::move(event)),
        // From version 1.14 a caller may say which age it saw last, and so miss no wake-up.
        callers_age_(minor_version() >= 14 && data.signal_event_data.last_event_age
                         ? &data.signal_event_data.last_event_age
                         : nullptr),
        age_seen_(callers_age_ ? *callers_age_ : event_->age),
        was_signaled_(event_->signaled) {
    if (event_->auto_reset) event_->signaled = false;
    ++event_->waiters;
  }

  ~Waiter() {
    --event_->waiters;
    if (callers_age_) *callers_age_ = event_->age;
  }

  bool activated() const { return was_signaled_ || event_->age != age_seen_; }

 private:
  std::shared_ptr<Event> event_;
  __u64* callers_age_;
  uint64_t age_seen_;
  bool was_signaled_;
};

int Events::create(kfd_ioctl_create_event_args& args) {
  // A signal event's id is its slot in the event page. Other kinds are numbered far above those.
  uint32_t id = args.event_type == KFD_IOC_EVENT_SIGNAL ? 1 : 1 << 30;
  std::lock_guard lock(mutex_);
  while (events_.contains(id)) ++id;
  events_[id] = std::make_shared<Event>(Event{.auto_reset = args.auto_reset != 0});
  args.event_id = args.event_trigger_data = args.event_slot_index = id;
  args.event_page_offset = kEventPageOffset;
  return 0;
}

int Events::destroy(kfd_ioctl_destroy_event_args& args) {
  if (int error = interrupt(args.event_id)) return error;  // wakes those who wait for it
  std::lock_guard lock(mutex_);
  events_.erase(args.event_id);
  return 0;
}

int Events::reset(kfd_ioctl_reset_event_args& args) {
  std::lock_guard lock(mutex_);
  if (!events_.contains(args.event_id)) return EINVAL;
  events_[args.event_id]->signaled = false;
  return 0;
}

int Events::wait(kfd_ioctl_wait_events_args& args) {
  std::unique_lock lock(mutex_);
  std::list<Waiter> waiters;
  for (auto& data : std::span(pointer<kfd_event_data>(args.events_ptr), args.num_events)) {
    if (!events_.contains(data.event_id)) return EINVAL;
    waiters.emplace_back(events_[data.event_id], data);
  }
  bool complete = changed_.wait_for(lock, std::chrono::milliseconds(args.timeout), [&] {
    return args.wait_for_all ? std::ranges::all_of(waiters, &Waiter::activated)
                             : std::ranges::any_of(waiters, &Waiter::activated);
  });
  args.wait_result = complete ? KFD_IOC_WAIT_RESULT_COMPLETE : KFD_IOC_WAIT_RESULT_TIMEOUT;
  return 0;
}

int Events::interrupt(uint32_t id) {
  std::lock_guard lock(mutex_);
  if (!events_.contains(id)) return EINVAL;
  Event& event = *events_[id];
  event.signaled = !event.auto_reset || event.waiters == 0;  // a waiter uses up an auto-reset
  ++event.age;
  changed_.notify_all();
  return 0;
}

Events& events() {
  static auto* instance = new Events;
  return *instance;
}

}  // namespace kfd
