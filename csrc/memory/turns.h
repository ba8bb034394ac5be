// When a call may start. Calls overlap, as on stock ONNX Runtime, with three exceptions:
// - the runs of a model that takes one at a time;
// - a second try after a shortage, which has the GPU alone;
// - once calls on a GPU have clashed over memory, a run that would not fit beside the others.
// A call waits only before it starts. Midway it could hold a kernel's mutex that the others need.
#pragma once

#include <chrono>

#include "supply.h"

namespace ortrocm::memory {

class Turns {
 public:
  Turns(Supply& supply, const Calls& calls) : supply_(supply), calls_(calls) {}

  // A run may itself be waiting for the one that waits for it, as when they meet in a custom
  // operator. So a wait for memory ends after this long with no call finishing.
  std::chrono::milliseconds patience{30'000};
  bool clashed = false;

  // Whether the call can start without asking the driver or waiting.
  bool is_free(const Call& call) const;

  void wait(Lock& lock, const Call& call);

 private:
  bool model_is_busy(const Call& call) const;
  bool excluded(const Call& call) const;
  bool needs_room(const Call& call) const;
  bool fits(Lock& lock, const Call& call);

  Supply& supply_;
  const Calls& calls_;
};

}  // namespace ortrocm::memory
