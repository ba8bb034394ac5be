// Makes a Python function the adviser of the MIGraphX hooks.
//
// It runs on a thread of its own. On the main thread Python would run signal handlers between its
// statements, in the midst of the provider: Ctrl-C would leave a program half made, and a handler
// that ran the session would destroy it. This way signals wait for the call's end, as on stock.
#include "migraphx.h"

#include <unistd.h>

#include "../hooks/errands.h"
#include "../hooks/kept_program.h"
#include "../hooks/loaded_library.h"

namespace ortrocm {
namespace {

using hooks::migraphx::KeptProgram, hooks::migraphx::Request;

// At exit, Python up to 3.13 ends a daemon thread that asks for the GIL by unwinding it, which
// aborts the process in ONNX Runtime's frames. This stops the thread instead, as 3.14 does.
template <class Work>
void parking_at_exit(Work work) {
  struct Parking {
    bool needed = true;
    ~Parking() {
      while (needed) pause();
    }
  } parking;
  work();
  parking.needed = false;
}

template <class Work>
void releasing_gil(Work work) {
  PyThreadState* state = PyGILState_Check() ? PyEval_SaveThread() : nullptr;
  work();
  if (state) parking_at_exit([&] { PyEval_RestoreThread(state); });
}

struct Consultation {
  Request& request;
  hooks::Errands errands = {};
  std::future<int> errand = {};

  // A failed load leaves the parsed program, which can still be compiled.
  void start_load(std::string path) {
    errand = errands.post([&request = request, path] {
      int status = request.load(path);
      if (status == hooks::migraphx::kSuccess) request.status = status;
      return status;
    });
  }

  void start_compile() {
    errand = errands.post([&request = request] { return *(request.status = request.compile()); });
  }

  void start_save(std::string path) {
    errand = errands.post([&request = request, path] { return request.save(path); });
  }

  // Whether what was started has succeeded; nothing if it is still under way.
  std::optional<bool> wait(double seconds) {
    auto state = std::future_status::timeout;
    releasing_gil([&] { state = errand.wait_for(std::chrono::duration<double>(seconds)); });
    if (state != std::future_status::ready) return std::nullopt;
    return errand.get() == hooks::migraphx::kSuccess;
  }
};

PyObject* python_adviser = nullptr;  // never released

void consult_python(Request& request) {
  if (!Py_IsInitialized()) return;
  Consultation consultation{request};
  auto advise = [&] {
    PyGILState_STATE state = PyGILState_Ensure();
    PyObject* argument =
        py::cast(&consultation, py::return_value_policy::reference).release().ptr();
    PyObject* result = PyObject_CallOneArg(python_adviser, argument);
    if (!result) PyErr_WriteUnraisable(python_adviser);
    Py_XDECREF(result);
    Py_DECREF(argument);
    PyGILState_Release(state);
  };
  releasing_gil([&] { consultation.errands.serve([&] { parking_at_exit(advise); }); });
}

// Names and paths need not be UTF-8.
py::object as_text(const std::string& bytes) {
  return py::reinterpret_steal<py::object>(PyUnicode_DecodeFSDefault(bytes.c_str()));
}

py::memoryview as_view(std::string_view bytes) {
  return py::memoryview::from_memory(bytes.data(), bytes.size());
}

template <class Read>
auto of_request(Read read) {
  return [read](Consultation& self) { return read(self.request); };
}

void bind_request(py::module_& module) {
  py::class_<KeptProgram>(module, "KeptProgram");
  py::class_<Consultation> request(module, "MigraphxRequest");
  py::enum_<Request::Kind>(request, "Kind")
      .value("PARSE", Request::kParse)
      .value("COMPILE", Request::kCompile)
      .value("LOAD", Request::kLoad)
      .value("SAVE", Request::kSave);
  auto property = [&](const char* name, auto read) {
    request.def_property_readonly(name, of_request(read));
  };
  property("kind", [](Request& r) { return r.kind; });
  property("model", [](Request& r) { return r.call.model; });
  property("loading", [](Request& r) { return r.call.kind == memory::Call::kLoad; });
  property("device", [](Request& r) { return r.device; });
  property("complete", [](Request& r) { return r.complete; });
  property("content", [](Request& r) { return as_view(r.content); });
  property("address", [](Request& r) { return reinterpret_cast<uintptr_t>(r.content.data()); });
  property("folder", [](Request& r) { return as_text(r.options.folder); });
  property("settings", [](Request& r) { return r.options.settings; });
  property("ticket", [](Request& r) { return r.program.ticket; });
  property("shapes", [](Request& r) {
    py::dict shapes;
    for (const auto& [name, lengths] : r.options.shapes) shapes[py::bytes(name)] = lengths;
    return shapes;
  });
  property("steps", [](Request& r) {
    py::list steps;
    for (const auto& step : r.program.steps) steps.append(as_text(step));
    return steps;
  });
  property("ran_short", [](Request& r) {
    memory::Lock lock;
    return r.call.refusal || r.call.model->failure;
  });
  request.def("follow", [](Consultation& self, int64_t n) { self.request.program.ticket = n; })
      .def("reuse", [](Consultation& self,
                       const KeptProgram& kept) { return kept.lend_to(self.request.program); })
      .def("keep", of_request([](Request& r) { return std::make_unique<KeptProgram>(r); }))
      .def("allow", of_request([](Request& r) { r.allowed = true; }))
      .def("fail", of_request([](Request& r) { r.status = hooks::migraphx::kFailure; }))
      .def("start_load", &Consultation::start_load)
      .def("start_compile", &Consultation::start_compile)
      .def("start_save", &Consultation::start_save)
      .def("wait", &Consultation::wait);
}

}  // namespace

void bind_migraphx(py::module_& module) {
  bind_request(module);
  module.def("install_migraphx_hooks",
             [](const std::string& library, const Hip& hip, py::handle adviser) {
               if (!python_adviser) python_adviser = adviser.inc_ref().ptr();
               py::gil_scoped_release released;
               return hooks::migraphx::install(library, hip, consult_python);
             });
  module.def("library_image", [](const std::string& path) {
    std::vector<std::string_view> parts;
    {
      py::gil_scoped_release released;
      parts = LoadedLibrary::at(path).image();
    }
    py::list views;
    for (std::string_view part : parts) views.append(as_view(part));
    return views;
  });
  module.def(
      "library_needs", [](const std::string& path) { return LoadedLibrary::at(path).needs(); },
      WithoutGil());
  // MIGraphX reads the C environment, which os.environ does not always mirror.
  module.def("environment", [] {
    py::list variables;
    for (char** entry = environ; entry && *entry; ++entry) variables.append(as_text(*entry));
    return variables;
  });
}

}  // namespace ortrocm
