// Makes a Python function the adviser of the MIGraphX hooks.
//
// It runs on the provider's own thread, which is the caller's, so a log handler finds the locks
// that it would find on stock. MIGraphX's long steps run on a native thread meanwhile, so that the
// adviser can tell the user and other processes that they are still under way.
#include "migraphx.h"

#include <malloc.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "../compiler/turn.h"
#include "../hooks/current_call.h"
#include "../hooks/hip_hooks.h"
#include "../hooks/kept_program.h"
#include "../hooks/loaded_library.h"
#include "../hooks/migraphx_reasons.h"
#include "deferred_signals.h"
#include "hip_driver.h"
#include "own_python.h"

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

// glibc keeps freed memory that lies below anything in use, and MIGraphX frees much of that.
void trim_host_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

struct Consultation {
  Request& request;
  std::optional<CollectorPause> no_finalizers = {};
  std::future<int> step = {};

  // A failed load leaves a program that can still be compiled.
  void start_load(std::string path) {
    start([&request = request, path] {
      int status = request.load(path);
      if (status == hooks::migraphx::kSuccess) request.status = status;
      return status;
    });
  }

  // False while another compile has the process's turn.
  bool start_compile() {
    compiler::Turn turn = compiler::take_turn();
    if (!turn) return false;
    start([&request = request, held = std::make_shared<compiler::Turn>(std::move(turn))] {
      compiler::Turn until_compiled = std::move(*held);
      return *(request.status = request.compile());
    });
    return true;
  }

  void fail(const std::string& reason) {
    request.status = hooks::migraphx::kFailure;
    memory::Lock lock;
    if (!reason.empty()) request.call.model->failure_reason = reason;
  }

  // Leaves the program uncompiled. If the provider is told of success, it goes on loading.
  void abandon(bool succeeding) {
    request.status = succeeding ? hooks::migraphx::kSuccess : hooks::migraphx::kFailure;
    request.call.model->stale = request.abandoned = true;
  }

  // It succeeds if the session could be given so many bytes now.
  void start_trial_allocation(size_t size) {
    start([size] {
      return hooks::could_allocate(size) ? hooks::migraphx::kSuccess : hooks::migraphx::kFailure;
    });
  }

  void start_save(std::string path) {
    start([&request = request, path] { return request.save(path); });
  }

  // Whether what was started has succeeded; nothing if it is still under way.
  std::optional<bool> wait(double seconds) {
    std::optional<bool> succeeded;
    idle([&] {
      if (step.wait_for(std::chrono::duration<double>(seconds)) != std::future_status::timeout)
        succeeded = step.get() == hooks::migraphx::kSuccess;
    });
    return succeeded;
  }

  // gevent's time.sleep would switch to another greenlet, and move the provider's stack away.
  void sleep(double seconds) {
    idle([&] { std::this_thread::sleep_for(std::chrono::duration<double>(seconds)); });
  }

 private:
  // Where the process may have no more threads, `wait` does the work itself.
  void start(std::function<int()> work) {
    step = std::async(std::launch::async | std::launch::deferred, [&request = request, work] {
      auto& driver = static_cast<HipDriver&>(request.call.model->gpu.driver());
      Hip::OnDevice device(driver.hip, request.device);
      hooks::Scoped in_call(hooks::current_call, &request.call);
      int status = work();
      trim_host_memory();  // A load or a save holds about three copies of the weights.
      return status;
    });
  }

  // The collector is the whole process's, so it must not stay off through a compile.
  template <class Work>
  void idle(Work work) {
    no_finalizers.reset();
    releasing_gil(work);
    no_finalizers.emplace();
  }
};

PyObject* python_adviser = nullptr;  // never released
thread_local std::vector<const memory::Model*> advised_models;

void advise(Consultation& consultation) {
  // Under ORT_PARALLEL the provider's thread is one of ONNX Runtime's, and the caller waits for it.
  bool is_worker = consultation.request.call.kind == memory::Call::kWorker;
  hooks::Scoped for_caller(works_for_another_thread, is_worker);
  advised_models.push_back(consultation.request.call.model.get());
  consultation.no_finalizers.emplace();
  if (DeferredSignals::current) DeferredSignals::current->begin();
  PyObject* argument = py::cast(&consultation, py::return_value_policy::reference).release().ptr();
  PyObject* result = PyObject_CallOneArg(python_adviser, argument);
  if (!result) PyErr_WriteUnraisable(python_adviser);
  Py_XDECREF(result);
  Py_DECREF(argument);
  consultation.no_finalizers.reset();
  advised_models.pop_back();
}

void consult_python(Request& request) {
  if (!Py_IsInitialized()) return;
  Consultation consultation{request};
  parking_at_exit([&] {
    PyGILState_STATE state = PyGILState_Ensure();
    advise(consultation);
    PyGILState_Release(state);
  });
  // An error in the adviser may have left a step running, and dropping that waits for it.
  if (consultation.step.valid()) releasing_gil([&] { consultation.step = {}; });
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
  py::class_<KeptProgram>(module, "KeptProgram")
      .def("hold", &KeptProgram::hold)
      .def_property_readonly("loaded", &KeptProgram::is_loaded);
  using hooks::SharedWeights;
  py::class_<SharedWeights, std::shared_ptr<SharedWeights>>(module, "SharedWeights")
      .def(py::init<>());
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
  property("uploads", [](Request& r) { return r.uploads; });
  property("program_needs", [](Request& r) { return r.call.program_needs; });
  property("program_holds", [](Request& r) {
    memory::Lock lock;
    return *r.call.program;
  });
  property("failed", [](Request& r) { return r.status.value_or(0) != 0; });
  property("interrupted", [](Request&) {
    return DeferredSignals::current && DeferredSignals::current->will_raise();
  });
  request
      .def("follow",
           [](Consultation& self, int64_t ticket, bool uncalibrated, bool parses_at_once) {
             self.request.program.parses_at_once = parses_at_once;
             self.request.program.ticket = ticket;
             self.request.program.uncalibrated = uncalibrated;
           })
      .def("reuse", [](Consultation& self,
                       const KeptProgram& kept) { return kept.lend_to(self.request.program); })
      .def("keep",
           [](Consultation& self, uint64_t host_bytes) {
             return std::make_unique<KeptProgram>(self.request, host_bytes);
           })
      .def("allow", of_request([](Request& r) { r.allowed = true; }))
      .def("fail", &Consultation::fail, py::arg("reason") = "")
      .def("abandon", &Consultation::abandon, py::arg("succeeding"))
      .def("make_model_stale", of_request([](Request& r) { r.call.model->stale = true; }))
      .def("share",
           [](Consultation& self, std::shared_ptr<SharedWeights> weights, hooks::Uploads expected) {
             self.request.weights = std::move(weights);
             self.request.uploads = std::move(expected);
           })
      .def("start_trial_allocation", &Consultation::start_trial_allocation)
      .def("start_load", &Consultation::start_load)
      .def("start_compile", &Consultation::start_compile)
      .def("start_save", &Consultation::start_save)
      .def("wait", &Consultation::wait)
      .def("sleep", &Consultation::sleep);
}

}  // namespace

bool is_advising_on(const memory::Model& model) {
  return std::count(advised_models.begin(), advised_models.end(), &model) > 0;
}

void bind_migraphx(py::module_& module) {
  py::module_::import("_signal");  // for DeferredSignals
  bind_request(module);
  module.def("install_migraphx_hooks",
             [](const std::string& library, const Hip& hip, py::handle adviser) {
               if (!python_adviser) python_adviser = adviser.inc_ref().ptr();
               py::gil_scoped_release released;
               return hooks::migraphx::install(library, hip, consult_python);
             });
  module.def("note_migraphx_reasons", hooks::migraphx::note_reasons, WithoutGil());
  module.def("hook_uploads", hooks::hook_uploads, WithoutGil());
  module.def("trim_host_memory", trim_host_memory, WithoutGil());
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
