// One GPU's memory in this process, and the life of a call on it.
#pragma once

#include <memory>
#include <unordered_set>

#include "pool.h"
#include "turns.h"

namespace ortrocm::memory {

// Its functions take the lock themselves. Never destroy one: OrtValues can outlive everything.
class Gpu {
 public:
  explicit Gpu(std::unique_ptr<Driver> driver) : driver_(std::move(driver)) {}

  Driver& driver() { return *driver_; }

  // Waits for the call's turn. `nested` is for a thread that is inside another call, and so would
  // wait for itself. False if the model has failed meanwhile; the call is then over.
  bool begin(Call& call, bool nested = false);

  // `synchronised`: the call's stream is known to have finished its work.
  // Returns whether its outcome can be trusted: neither it nor its model has been refused memory.
  bool end(Call& call, bool raised, bool synchronised);

  // For ONNX Runtime. `call` is this thread's, or null.
  void* allocate(Call* call, size_t size, bool scratch);
  // Takes over pinned host memory, which goes back through hipFree as a stray does.
  void* adopt(Call* call, void* pointer) {
    Lock lock;
    if (call) call->model->has_weights_on_host = true;
    return *strays_.insert(pointer).first;
  }
  // Never calls the driver. True if memory now waits for sweep().
  bool free(Call* call, void* pointer);

  // Gives back the account's idle blocks; with `rest`, also each one that becomes idle later.
  void trim(Account& account, bool rest = false);
  void sweep();

  // What the account could still allocate.
  uint64_t room(const Account& account);
  // The same by what is certain, and whatever its own limit leaves.
  uint64_t shared_room_at_most(const Account& account);

 private:
  std::unique_ptr<Driver> driver_;
  Calls calls_;
  CallId last_id_ = 0;
  // Memory for a native session that was used directly, and so not in a call. With no stream to go
  // by, it is never reused.
  std::unordered_set<void*> strays_;
  std::vector<void*> freed_strays_;

 public:
  // Hold the lock to use these.
  Supply supply{*driver_, calls_};
  Pool pool{supply, calls_};
  Turns turns{supply, calls_};
};

}  // namespace ortrocm::memory
