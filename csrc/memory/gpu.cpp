#include "gpu.h"

#include <string>
#include <utility>

#include "../vendor_api.h"

namespace ortrocm::memory {
namespace {

// A library's refusal has led to an error if the call raised one. The threads that ONNX Runtime
// starts work for any of the model's calls, so theirs count until no run is left.
void settle_doubts(Call& call, bool raised) {
  Model& model = *call.model;
  for (Call* doubter : std::vector(model.doubts)) {
    if (doubter != &call && doubter->kind != Call::kWorker) continue;
    if (raised) call.fail(*doubter->refusal);
    if (doubter == &call || model.streams == 0) doubter->set_refusal(std::nullopt);
  }
}

}  // namespace

bool Gpu::begin(Call& call, bool nested) {
  Lock lock;
  Model& model = *call.model;
  call.id = ++last_id_;
  if (call.kind != Call::kCopy) call.account().resting = false;
  calls_.push_back(&call);
  if (call.kind == Call::kRun && model.pooled && !call.exclusive) {
    Layouts& layouts = call.account().layouts;
    call.layout = layouts.covering(call.record.shape);
    call.guide = call.layout ? call.layout : layouts.nearest(call.record.shape);
    const auto& last = call.account().last_run;
    if (last.was_a_repeat && last.shape == call.record.shape) call.repeats = last.id;
  }
  if (call.guide) call.record.tensors.reserve(call.guide->tensors.size());

  auto start = [&] {
    if (model.failure) {
      calls_.erase(std::find(calls_.begin(), calls_.end(), &call));
      return progress.notify_all();
    }
    for (Call* other : calls_)
      if (other->started) other->overlapped = call.overlapped = true;
    call.started = true;
    call.adds_stream = call.has_stream() && ++model.streams > model.most_streams;
    model.most_streams += call.adds_stream;
  };
  if (nested || turns.is_free(call)) {
    start();
    return call.started;
  }
  lock.unlock();
  driver_->blocking([&] {
    Lock waiting;
    turns.wait(waiting, call);
    start();
  });
  return call.started;
}

bool Gpu::end(Call& call, bool raised, bool synchronised) {
  bool has_queued_work = !synchronised && call.used_pool;
  if (has_queued_work) driver_->blocking([&] { has_queued_work = !driver_->synchronize(); });

  Lock lock;
  Model& model = *call.model;
  Account& account = call.account();
  // Only now has the provider let go of its last program, and the new one taken all its memory.
  if (call.changed_program) supply.fit_spares(lock, account);
  model.streams -= call.has_stream();
  settle_doubts(call, raised);
  bool failed = call.failure || model.failure;
  bool trusted = !failed && std::all_of(model.doubts.begin(), model.doubts.end(),
                                        [](Call* doubter) { return doubter->kind == Call::kCopy; });
  // Earlier runs count too: the provider keeps library handles for each that it has had at once.
  turns.clashed |= failed && (call.overlapped || model.most_streams > 1);
  if (call.kind == Call::kRun && trusted && !raised) {
    account.largest_run = std::max<uint64_t>(account.largest_run.value_or(0), call.record.peak);
    account.cost_of_a_stream =
        std::max(account.cost_of_a_stream, model.kept_by_libraries / model.most_streams);
  }

  pool.release_blocks(call);
  // Only hipFree can then make the call's blocks safe to use again.
  if (has_queued_work) supply.give_back(lock, kUnlimited);
  calls_.erase(std::find(calls_.begin(), calls_.end(), &call));
  pool.end(call, trusted && !raised);
  progress.notify_all();
  return trusted;
}

void* Gpu::allocate(Call* call, size_t size, bool scratch) {
  if (call && call->kind != Call::kWorker && call->model->pooled && &call->model->gpu == this) {
    Lock lock;
    return pool.allocate(lock, *call, size, scratch);
  }
  sweep();
  void* pointer = nullptr;
  if (int status = driver_->allocate(&pointer, size); status != hip_api::kSuccess)
    throw AllocationError("hipMalloc failed with HIP error " + std::to_string(status));
  Lock lock;
  strays_.insert(pointer);
  return pointer;
}

bool Gpu::free(Call* call, void* pointer) {
  if (call && (call->kind == Call::kWorker || &call->model->gpu != this)) call = nullptr;
  Lock lock;
  if (Block* block = supply.block_at(pointer)) {
    pool.free(*block, pointer, call);
    return block->account->resting && block->tensors.empty();
  }
  ensure(strays_.erase(pointer), "a freed pointer was allocated here");
  freed_strays_.push_back(pointer);
  return true;
}

void Gpu::trim(Account& account, bool rest) {
  Lock lock;
  account.resting |= rest;
  while (supply.drop_spare(lock, &account, false, rest)) continue;
  pool.trim(lock, account);
}

void Gpu::sweep() {
  Lock lock;
  supply.give_back_resting(lock);
  auto pointers = std::exchange(freed_strays_, {});
  lock.unlock();
  if (pointers.empty()) return;
  driver_->blocking([&] {
    for (void* pointer : pointers) driver_->free(pointer);
  });
}

uint64_t Gpu::room(const Account& account) {
  Lock lock;
  uint64_t shared = supply.shared_room(lock, account);
  return std::min(shared, account.room());
}

uint64_t Gpu::shared_room_at_most(const Account& account) {
  Lock lock;
  return supply.shared_room(lock, account, &Room::at_most);
}

}  // namespace ortrocm::memory
