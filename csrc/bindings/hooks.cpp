#include "../hooks/current_call.h"
#include "../hooks/hip_hooks.h"
#include "../hooks/variables.h"
#include "bindings.h"
#include "migraphx.h"
#include "own_python.h"

namespace ortrocm {

void bind_hooks(py::module_& module) {
  using namespace hooks;
  py::enum_<LibraryKind>(module, "LibraryKind")
      .value("PROVIDER", LibraryKind::kProvider)
      .value("COMPILER", LibraryKind::kCompiler)
      .value("FRAGILE", LibraryKind::kFragile);
  module.def(
      "install_hip_hooks",
      [](const Hip& hip, std::vector<std::optional<Gauge>> gauges,
         const std::vector<std::pair<std::string, LibraryKind>>& libraries,
         std::string thread_starter) {
        Setup setup{std::move(gauges), {}, std::move(thread_starter)};
        for (const auto& [prefix, kind] : libraries) setup.libraries.push_back({prefix, kind});
        return install(hip, std::move(setup));
      },
      WithoutGil());
  module.def("hook_getenv", hook_getenv, WithoutGil());
  module.def("call_with_variables", [](const Variables& variables, py::handle function) {
    Scoped shown(shown_variables, &variables);
    return function();
  });
  module.def("works_for_another_thread", [] { return works_for_another_thread; });
  py::module_::import("os").attr("register_at_fork")(
      py::arg("after_in_child") = py::cpp_function(CollectorPause::after_fork));
  module.def("is_in_provider", [] { return current_call != nullptr; });
  bind_migraphx(module);
}

}  // namespace ortrocm
