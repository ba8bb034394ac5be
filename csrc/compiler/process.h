// The parent's side of the compiling process, whose own side is in program/.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "../memory/call.h"
#include "protocol.h"
#include "turn.h"

namespace ortrocm::compiler {

struct Command {
  std::string path;
  std::vector<std::string> words, environment;
  int model, program;  // The descriptors of the files that it reads and writes.
  uint64_t overhead;   // What its HIP takes unseen by the guard, which is booked too.
};

// A native thread books what the child allocates against the model's limits. The child is among the
// GPU's spares, so it is killed before any request of this process is refused.
class Process {
 public:
  Process(Turn turn, std::shared_ptr<memory::Model> model, const Command& command);
  Process(const Process&) = delete;
  ~Process() { stop(); }

  // The child's last word, once it has gone and its memory and its turn are free.
  std::optional<Message> outcome() const;

  // Kills the child, and waits until it has gone.
  void stop();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace ortrocm::compiler
