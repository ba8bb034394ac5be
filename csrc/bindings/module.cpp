// ortrocm._native. src/ortrocm/_native.pyi lists what it holds.
#include "bindings.h"

PYBIND11_MODULE(_native, module) {
  ortrocm::bind_query(module);
  ortrocm::bind_memory(module);
  ortrocm::bind_ledger(module);
  ortrocm::bind_hooks(module);
  ortrocm::bind_compiler(module);
  ortrocm::bind_leases(module);
  ortrocm::bind_background(module);
  ortrocm::bind_onnxruntime(module);
  ortrocm::bind_run_bounds(module);
  ortrocm::bind_session_log(module);
  ortrocm::bind_model_files(module);
}
