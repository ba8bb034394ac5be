// Bytes are *held* once the driver has handed them out, and
// *allocated* while a tensor lives in them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>

#include "layout.h"

namespace ortrocm::memory {

constexpr uint64_t kUnlimited = UINT64_MAX;

constexpr uint64_t less(uint64_t bytes, uint64_t taken) { return bytes - std::min(bytes, taken); }

// The bytes that libraries have allocated for one thing, and not yet freed. The lock guards it.
using Tally = std::shared_ptr<uint64_t>;

// A cap. Bytes are booked before the driver is asked, so that threads cannot overshoot together.
struct Budget {
  uint64_t limit = kUnlimited;
  uint64_t booked = 0;  // held, or about to be

  uint64_t room() const { return less(limit, booked); }
};

// How a session with no booking shares the GPU. It never takes what others have booked. It takes
// the headroom, which is a share of the free memory, only once idle blocks and spares have gone.
struct Sharing {
  uint64_t largest_headroom;
  double headroom_share;
  std::function<uint64_t()> others_bookings;  // it reads files, so call it without the lock
};

// Why an allocation was refused, and the figures at that moment.
struct Refusal {
  enum Cause { kSessionLimit, kProcessLimit, kGpuFull };

  Cause cause;
  uint64_t requested;
  uint64_t held;
  uint64_t needed = 0;  // what the call cannot do without, even alone on a fresh model; or 0
};

struct Block;

// Counts a GPU's calls in the order of their arrival. 0 is no call.
using CallId = uint64_t;
constexpr CallId kNever = UINT64_MAX;

// One session's memory on one GPU. It outlives the session for as long as any of that memory does.
struct Account {
  Budget budget;
  std::optional<Sharing> sharing;
  bool has_booking = false;  // other processes leave its whole limit alone
  bool resting = false;      // its blocks go back to the driver as soon as they are idle

  uint64_t held = 0, peak = 0;
  uint64_t idle = 0;  // the part of `held` that is in idle blocks

  // Shows other processes each change of `held`. It is called under the lock.
  std::function<void(uint64_t before, uint64_t now)> publish;

  // For the pool.
  Layouts layouts;
  uint64_t allocated = 0;
  // Its latest run that ended well.
  struct {
    CallId id = 0;
    Shape shape;
    size_t peak = 0;
    bool was_a_repeat = false;  // of the one before, in shape and in need
  } last_run;
  // Blocks that tensors share, by their largest gap. A small tensor would pin a large block.
  std::multimap<size_t, Block*> shared_by_small, shared_by_siblings;

  // For taking turns: the most that one run has allocated, and what libraries keep for each stream.
  std::optional<uint64_t> largest_run;
  uint64_t cost_of_a_stream = 0;

  // What its own limit leaves, if its idle blocks went back.
  uint64_t room() const { return less(budget.limit, budget.booked - idle); }

  void set_held(uint64_t bytes);
};

// The most that all accounts have held together since the last call. Hold the lock.
uint64_t restart_peak();

}  // namespace ortrocm::memory
