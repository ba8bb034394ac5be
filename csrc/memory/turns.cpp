#include "turns.h"

#include <utility>

namespace ortrocm::memory {
namespace {

// Waiting calls go in the order of their arrival, so that none starves.
bool is_ahead(const Call& other, const Call& call) {
  if (&other == &call || (!other.started && other.id > call.id)) return false;
  // A reload does not wait for the calls on the model that it replaces.
  return other.model->account != call.model->account || !other.model->failure;
}

constexpr uint64_t kUnknown = kUnlimited / 4;

// The most that a run is likely to allocate.
uint64_t expected(const Call& call) {
  if (call.kind != Call::kRun) return 0;
  if (call.layout) return round_up(call.layout->size, kPage) + round_up(call.layout->kept, kPage);
  auto largest = call.account().largest_run;
  return largest ? 2 * *largest : kUnknown;
}

uint64_t still_to_come(const Call& call) {
  uint64_t taken = std::max<uint64_t>(call.allocated, call.slab ? call.slab->size : 0);
  uint64_t handles = call.adds_stream ? call.account().cost_of_a_stream : 0;
  return less(expected(call), taken) + less(handles, call.taken_by_libraries);
}

}  // namespace

bool Turns::is_free(const Call& call) const {
  return !model_is_busy(call) && !excluded(call) && !needs_room(call);
}

void Turns::wait(Lock& lock, const Call& call) {
  using Clock = std::chrono::steady_clock;
  auto deadline = Clock::now() + patience;
  auto count_ahead = [&] {
    return std::count_if(calls_.begin(), calls_.end(),
                         [&](Call* other) { return other->id < call.id; });
  };
  for (auto ahead = count_ahead(); !call.model->failure;) {
    if (auto now_ahead = count_ahead(); std::exchange(ahead, now_ahead) != now_ahead)
      deadline = Clock::now() + patience;
    bool has_memory = Clock::now() >= deadline || !needs_room(call) || fits(lock, call);
    bool has_gpu = Clock::now() >= deadline || !excluded(call);
    if ((has_memory || !needs_room(call)) && has_gpu && !model_is_busy(call)) return;
    // The timeout also notices memory that another program gives back.
    progress.wait_for(lock, std::min(patience, std::chrono::milliseconds(20)));
  }
}

bool Turns::model_is_busy(const Call& call) const {
  if (call.kind != Call::kRun || !call.model->one_at_a_time) return false;
  return std::any_of(calls_.begin(), calls_.end(), [&](const Call* other) {
    return other->model == call.model && other->kind == Call::kRun && is_ahead(*other, call);
  });
}

bool Turns::excluded(const Call& call) const {
  return std::any_of(calls_.begin(), calls_.end(), [&](const Call* other) {
    return (call.exclusive || other->exclusive) && is_ahead(*other, call);
  });
}

bool Turns::needs_room(const Call& call) const {
  if (!clashed || !call.has_stream()) return false;
  return std::any_of(calls_.begin(), calls_.end(), [&](const Call* other) {
    return other->has_stream() && is_ahead(*other, call);
  });
}

bool Turns::fits(Lock& lock, const Call& call) {
  const Account& account = call.account();
  uint64_t shared_room = supply_.shared_room(lock, account);
  uint64_t own_room = account.room();
  for (const Call* other : calls_) {
    if (!is_ahead(*other, call)) continue;
    if (!other->started) return false;
    shared_room = less(shared_room, still_to_come(*other));
    if (&other->account() == &account) own_room = less(own_room, still_to_come(*other));
  }
  uint64_t need = expected(call);
  // One more stream takes library handles for good, and the largest run must still fit after that.
  if (call.model->streams == call.model->most_streams)
    need = std::max(need, account.largest_run.value_or(0)) + account.cost_of_a_stream;
  return need <= std::min(own_room, shared_room);
}

}  // namespace ortrocm::memory
