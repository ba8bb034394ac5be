// What the vendor libraries, the kernel and the loader say.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdlib>

#include "../hooks/loaded_library.h"
#include "../query/bookings.h"
#include "../query/gauge.h"
#include "../query/probe.h"
#include "bindings.h"

namespace ortrocm {
namespace {

std::pair<uint64_t, uint64_t> as_pair(Memory memory) { return {memory.free, memory.total}; }

// Paths and variables need not be UTF-8.
py::object decoded(const char* text) {
  return text ? py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(text)) : py::none();
}

void bind_process(py::module_& module) {
  module.def("loader_generation", &LoadedLibrary::generation, WithoutGil());
  module.def("loaded_libraries", [] {
    std::vector<LoadedLibrary> libraries;
    {
      py::gil_scoped_release released;
      libraries = LoadedLibrary::all();
    }
    py::list paths;
    for (const auto& library : libraries) paths.append(decoded(library.path().c_str()));
    return paths;
  });
  module.def(
      "library_bound_by",
      [](const std::string& importer, const char* function) {
        for (const auto& library : LoadedLibrary::all())
          if (library.path() == importer) return library_at(library.target_of(function));
        return std::string();
      },
      WithoutGil());
  module.def(
      "library_imports",
      [](const std::string& path) { return LoadedLibrary::at(path).imports(""); }, WithoutGil());
  module.def(
      "library_exporting_globally",
      [](const char* function) { return library_at(global_symbol(function)); }, WithoutGil());
  module.def(
      "library_loaded_as",
      [](const char* soname, const char* function) {
        return library_at(loaded_symbol(soname, function));
      },
      WithoutGil());
  module.def(
      "load_library", [](const std::string& path) { SharedLibrary({path}, RTLD_NOW); },
      WithoutGil());
  // HIP reads the C environment, which os.environ does not always mirror.
  module.def("visibility_masks", [] {
    return py::make_tuple(decoded(getenv("ROCR_VISIBLE_DEVICES")),
                          decoded(getenv("HIP_VISIBLE_DEVICES")),
                          decoded(getenv("CUDA_VISIBLE_DEVICES")));
  });
}

void bind_vendors(py::module_& module) {
  py::class_<HipDevice>(module, "HipDevice")
      .def_readonly("pci_address", &HipDevice::pci_address)
      .def_readonly("uuid", &HipDevice::uuid)
      .def_readonly("name", &HipDevice::name)
      .def_readonly("arch", &HipDevice::arch)
      .def_readonly("integrated", &HipDevice::integrated);
  py::class_<Hip>(module, "Hip")
      .def(py::init<const std::vector<std::string>&>(), WithoutGil())
      .def("devices", &Hip::devices, WithoutGil())
      .def(
          "copy_to_host",
          [](const Hip& hip, uintptr_t to, uintptr_t from, size_t size) {
            hip.copy_to_host(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from), size);
          },
          WithoutGil())
      .def(
          "wait_for_stream",
          [](const Hip& hip, uintptr_t stream) {
            hip.wait_for_stream(reinterpret_cast<void*>(stream));
          },
          WithoutGil())
      .def("clear_error", &Hip::clear_error);
  py::class_<SmiQuery>(module, "SmiQuery")
      .def(py::init<std::vector<std::string>, uint64_t, bool>());
  module.def(
      "probe_memory",
      [](const Hip* hip, int ordinal, const SmiQuery* smi) {
        Probe probe = probe_memory(hip, ordinal, smi);
        return std::tuple(probe.source, probe.memory.free, probe.memory.total, probe.failures);
      },
      WithoutGil());
}

void bind_kernel(py::module_& module) {
  py::class_<Counter, std::shared_ptr<Counter>>(module, "Counter")
      .def(py::init<std::string, std::string>(), py::arg("path"), py::arg("field") = "")
      .def("read", &Counter::read);
  py::class_<Ceiling>(module, "Ceiling")
      .def(py::init<uint64_t, Counters, Counters>(), py::arg("base"), py::arg("plus"),
           py::arg("minus"))
      .def("read", &Ceiling::read);
  py::class_<Bookings>(module, "Bookings")
      .def(py::init<std::string, std::string, uint64_t, uint64_t>())
      .def("outstanding", &Bookings::outstanding);
  py::class_<Gauge>(module, "Gauge")
      .def(py::init<uint64_t, std::shared_ptr<Counter>, uint64_t, std::vector<Ceiling>>())
      .def_readonly("size", &Gauge::size)
      .def(
          "read", [](const Gauge& gauge) { return as_pair(gauge.read()); }, WithoutGil())
      .def("lowered", [](const Gauge& gauge, uint64_t free, uint64_t total) {
        return as_pair(gauge.lowered({free, total}));
      });
}

}  // namespace

void bind_query(py::module_& module) {
  py::register_exception<Failure>(module, "Failure");
  bind_process(module);
  bind_vendors(module);
  bind_kernel(module);
}

}  // namespace ortrocm
