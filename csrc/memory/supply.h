// Where a GPU's memory comes from: idle blocks, else the driver, within the limits.
//
// A request is booked against the session's and the process's budget, then held against what the
// GPU has free at that moment, and only then passed to the driver. Where it does not fit, idle
// blocks go back first, whichever session they belong to, and then spares. It is refused only when
// none are left. They also go when it reaches into the headroom, but that is no ground to refuse.
#pragma once

#include <functional>
#include <map>
#include <stdexcept>

#include "call.h"
#include "driver.h"
#include "spares.h"

namespace ortrocm::memory {

// What came of a request. With neither a refusal nor success, the driver failed for another reason.
struct Grant {
  int status;  // HIP's
  std::optional<Refusal> refusal = {};
};

// What a GPU has free for an account, with others' bookings taken off.
struct Room {
  uint64_t at_most;  // a larger request is refused; the driver decides on a smaller one
  uint64_t likely;
  uint64_t before_headroom;
};

class Supply {
 public:
  Supply(Driver& driver, const Calls& calls) : driver_(driver), calls_(calls) {}

  Budget process;            // for all sessions together
  uint64_t reservation = 0;  // what other processes leave alone for all of them
  Spares spares;

  // Books `size` bytes, and has `allocate` get them from the driver. The caller then adds them to
  // what the account has held, or refunds them.
  Grant book(Lock& lock, const Call& call, uint64_t size, const std::function<int()>& allocate);
  void refund(Account& account, uint64_t size);

  // After a request that a run cannot do without has been refused. True if it is worth repeating.
  bool evict_for(Lock& lock, const Call& call, const Grant& grant);

  // The block, if the grant is a success.
  std::pair<Block*, Grant> new_block(Lock& lock, const Call& call, size_t size);

  // The smallest idle block within these sizes that the call may use; null if there is none.
  Block* reuse(const Call& call, size_t least, size_t most);

  void make_idle(Block& block);
  void end_idleness(Block& block);
  Block* block_at(const void* pointer);

  // Returns idle blocks to the driver until `bytes` have gone or none are left. With an account,
  // only its own. Those that a request for `wanted` bytes has just outgrown go first. Those that
  // have been used since the call `stay_since` began stay.
  void give_back(Lock& lock, uint64_t bytes, const Account* only = nullptr, size_t wanted = 0,
                 CallId stay_since = kNever);
  void give_back_resting(Lock& lock);
  // False if there is none that would free anything. With an account, only one of its own.
  bool drop_spare(Lock& lock, const Account* only, bool even_lasting = true,
                  bool for_idleness = false);

  // Drops spares until the rest are within `spares.allowance`.
  void fit_spares(Lock& lock, const Account& account);

  // What could still be allocated if all idle blocks went back: under the process's limit, and
  // under both that and what the GPU has free for this account.
  uint64_t process_room() const { return less(process.limit, process.booked - idle_bytes_); }
  uint64_t shared_room(Lock& lock, const Account& account, uint64_t Room::* figure = &Room::likely);

  uint64_t in_blocks() const { return in_blocks_; }
  uint64_t in_use() const { return in_blocks_ - idle_bytes_; }

 private:
  std::optional<Refusal::Cause> make_room(Lock& lock, Account& account, uint64_t size);
  Room room_for(Lock& lock, const Account& account);
  bool reclaim(Lock& lock, uint64_t bytes, const Account* only, size_t wanted);
  void release(Lock& lock, const std::vector<Block*>& blocks);

  Driver& driver_;
  const Calls& calls_;
  std::map<const char*, Block> blocks_;
  Block::Index idle_;  // by size
  uint64_t in_blocks_ = 0, idle_bytes_ = 0;
  uint64_t requested_ = 0;  // by threads that are in the driver now
  uint64_t releasing_ = 0;  // likewise, on their way back
};

}  // namespace ortrocm::memory
