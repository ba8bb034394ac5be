#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "bindings.h"

namespace ortrocm {

// Holds Python's signal handlers back until a call into ONNX Runtime has ended.
//
// On stock they wait, because no Python runs inside that call. The compile cache does run there,
// and Python would run handlers between its statements: Ctrl-C would leave a program half made.
// Python has no switch for this, so each handler is swapped for one that only notes its signal.
// Hold the GIL to use this. It costs nothing until `begin`.
class DeferredSignals {
 public:
  static inline thread_local DeferredSignals* current = nullptr;  // of this thread's call

  // A handler whose signal is already pending does run here, but its exception waits.
  void begin();

  // Whether the call is sure to end in an exception, as after Ctrl-C under Python's own handler.
  bool will_raise() const;

  // Puts the handlers back and runs those that are due. Throws what one of them has raised.
  void end() {
    if (begun_) deliver();
  }

 private:
  struct Swap {
    int number;
    py::object handler, stand_in;
    std::shared_ptr<bool> due;
  };

  void deliver();
  bool set_handler(int number, py::handle handler);

  bool begun_ = false;
  std::vector<Swap> swaps_;
  std::optional<py::error_already_set> raised_;
};

}  // namespace ortrocm
