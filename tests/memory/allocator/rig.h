// Plays ONNX Runtime's part, and tells the checked driver of each tensor.
#pragma once

#include "checked_driver.h"
#include "memory/gpu.h"

// When it ends, all memory must have gone back to the driver.
class Rig {
 public:
  CheckedDriver& driver = *new CheckedDriver;
  Gpu gpu{std::unique_ptr<Driver>(&driver)};

  ~Rig() {
    for (auto& account : accounts_) gpu.trim(*account, true);
    gpu.sweep();
    CHECK(driver.held == 0 && gpu.supply.process.booked == 0 && gpu.supply.in_blocks() == 0);
    for (auto& account : accounts_)
      CHECK(account->held == 0 && account->idle == 0 && account->budget.booked == 0);
  }

  std::shared_ptr<Model> model(uint64_t limit = kUnlimited) {
    accounts_.push_back(std::make_shared<Account>());
    accounts_.back()->budget.limit = limit;
    return model(accounts_.back());
  }

  std::shared_ptr<Model> model(std::shared_ptr<Account> account) {
    return std::shared_ptr<Model>(new Model{gpu, std::move(account), true, false});
  }

  // As when Python drops an OrtValue. True if memory then waits for a sweep.
  bool drop(void* pointer) {
    driver.tensor_freed({}, pointer);
    return gpu.free(nullptr, pointer);
  }

 private:
  std::vector<std::shared_ptr<Account>> accounts_;
};

// A call, which ends with its scope at the latest.
class Run {
 public:
  Call call;

  // `waits` is for a run that has a thread to itself.
  Run(Rig& rig, std::shared_ptr<Model> model, std::vector<int64_t> shape = {1},
      Call::Kind kind = Call::kRun, bool waits = false, bool exclusive = false)
      : call(std::move(model), kind), rig_(rig) {
    call.record.shape.dimensions = std::move(shape);
    call.exclusive = exclusive;
    open_ = rig.gpu.begin(call, !waits);
  }
  ~Run() {
    if (open_) end();
  }

  // Null if it is refused.
  void* allocate(size_t size, bool scratch = false) {
    try {
      void* pointer = rig_.gpu.allocate(&call, size, scratch);
      rig_.driver.tensor_allocated(call.id, pointer, size);
      return pointer;
    } catch (const AllocationError&) {
      raised_ = true;
      return nullptr;
    }
  }

  // `users` are the other streams that have work queued on it.
  void free(void* pointer, std::vector<CheckedDriver::Stream> users = {}) {
    users.push_back(call.id);
    rig_.driver.tensor_freed(users, pointer);
    rig_.gpu.free(&call, pointer);
  }

  // Tensors of these sizes, each alive until the next has been made. False if one is refused.
  bool chain(const std::vector<size_t>& sizes) {
    void* previous = nullptr;
    for (size_t size : sizes) {
      void* next = allocate(size);
      if (previous) free(previous);
      if (!(previous = next)) return false;
    }
    free(previous);
    return true;
  }

  // Returns whether its outcome can be trusted. A run that raises has not been synchronised.
  bool end(bool synchronises = true) {
    open_ = false;
    synchronises &= !raised_;
    if (synchronises) rig_.driver.stream_synchronised(call.id);
    return rig_.gpu.end(call, raised_, synchronises);
  }

 private:
  Rig& rig_;
  bool open_, raised_ = false;
};
