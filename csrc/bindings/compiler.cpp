// The compiling process, and the means to look after it without disturbing the program.
#include "../compiler/process.h"
#include "../hooks/current_call.h"
#include "bindings.h"
#include "deferred_signals.h"
#include "own_python.h"

namespace ortrocm {
namespace {

// No finalizer, log handler or signal handler of the program's runs before the function has ended.
void call_undisturbed(py::handle function) {
  DeferredSignals signals;
  std::optional<py::error_already_set> error;
  {
    hooks::Scoped postponing_logs(works_for_another_thread, true);
    CollectorPause no_finalizers;
    signals.begin();
    if (!py::reinterpret_steal<py::object>(PyObject_CallNoArgs(function.ptr()))) error.emplace();
  }
  signals.end();
  if (error) throw *error;
}

}  // namespace

void bind_compiler(py::module_& module) {
  using compiler::Message, compiler::Process;
  using Words = std::vector<std::string>;
  py::class_<Message> outcome(module, "CompileOutcome");
  py::enum_<Message::Kind>(outcome, "Kind")
      .value("COMPILED", Message::kCompiled)
      .value("FAILED", Message::kFailed)
      .value("UNABLE", Message::kUnable)
      .value("CRASHED", Message::kCrashed);
  outcome.def_readonly("kind", &Message::kind)
      .def_readonly("signal", &Message::number)
      .def_readonly("held", &Message::held)
      .def_readonly("wanted", &Message::wanted)
      .def_property_readonly("reason", [](const Message& self) { return py::bytes(self.text); });
  py::class_<Process>(module, "CompilingProcess")
      // It keeps the GIL, so that no fork of Python's inherits the child's end of the channel.
      .def_static(
          "start",
          [](std::shared_ptr<memory::Model> model, std::string path, Words words, Words environment,
             int source, int program, uint64_t overhead) -> std::unique_ptr<Process> {
            compiler::Turn turn = compiler::take_turn();
            if (!turn) return nullptr;
            compiler::Command command{path, words, environment, source, program, overhead};
            return std::make_unique<Process>(std::move(turn), model, command);
          })
      .def_property_readonly("outcome", &Process::outcome)
      .def("stop", &Process::stop, WithoutGil());
  module.def("call_undisturbed", call_undisturbed);
}

}  // namespace ortrocm
