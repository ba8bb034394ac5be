#pragma once

#include "../memory/gpu.h"
#include "migraphx_hooks.h"

namespace ortrocm::hooks::migraphx {

// Refers to a compiled program. After `hold`, that stays among its GPU's spares while there is
// room.
class KeptProgram {
 public:
  KeptProgram(const Request& compiled, uint64_t host_bytes)
      : model_(compiled.call.model),
        real_(compiled.program.real),
        steps_(compiled.program.steps),
        cost_{compiled.call.program, host_bytes} {}
  KeptProgram(const KeptProgram&) = delete;

  ~KeptProgram() {
    std::shared_ptr<void> real;  // it goes after the lock
    memory::Lock lock;
    if ((real = real_.lock())) model_->gpu.supply.spares.remove(real);
  }

  void hold(bool lasting, bool irreplaceable) {
    lasting_ = lasting;
    cost_.irreplaceable = irreplaceable;
    use();
  }

  bool is_loaded() const { return !real_.expired(); }

  // Makes a program that is about to be parsed stand for this one. False if this one has given way.
  bool lend_to(Program& program) const {
    if ((program.real = use())) program.compiled_by = steps_;
    return program.real != nullptr;
  }

 private:
  std::shared_ptr<void> use() const {
    memory::Lock lock;
    auto real = real_.lock();
    if (real) model_->gpu.supply.spares.touch(*model_->account, real, cost_, lasting_);
    return real;
  }

  std::shared_ptr<memory::Model> model_;
  std::weak_ptr<void> real_;
  Steps steps_;
  memory::Spares::Cost cost_;
  bool lasting_ = false;
};

}  // namespace ortrocm::hooks::migraphx
