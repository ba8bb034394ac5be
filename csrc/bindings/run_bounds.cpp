// Ends a run of ONNX Runtime that takes too long, or too much of the host's memory.
//
// A thread watches the run, and sets `terminate` on its RunOptions, which ONNX Runtime reads
// between nodes. No Python runs on that thread, since a finalizer could want a lock that the caller
// holds: it calls only the property's own C++ getter and setter, with the collector paused.
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <fstream>
#include <thread>

#include "bindings.h"
#include "own_python.h"

namespace ortrocm {
namespace {

// The bytes in RAM that no file backs.
int64_t private_memory() {
  int64_t size = 0, resident = 0, shared = 0;
  std::ifstream("/proc/self/statm") >> size >> resident >> shared;
  return (resident - shared) * sysconf(_SC_PAGESIZE);
}

class RunBounds {
 public:
  enum Passed { kNone, kTime, kMemory };

  // `terminate` ends the run. `is_cancelled` may be None; once it returns true, the run is ended.
  RunBounds(py::object terminate, py::object is_cancelled, double seconds, int64_t bytes)
      : terminate_(terminate), is_cancelled_(is_cancelled) {
    auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(seconds);
    int64_t most = private_memory() + bytes;
    std::thread([this, ended = ended_, follows = !is_cancelled.is_none(), deadline, most] {
      for (; !*ended; std::this_thread::sleep_for(std::chrono::milliseconds(5))) {
        Passed passed = std::chrono::steady_clock::now() > deadline ? kTime
                        : private_memory() > most                   ? kMemory
                                                                    : kNone;
        if (passed == kNone && !follows) continue;
        if (!Py_IsInitialized()) return;
        PyGILState_STATE state = PyGILState_Ensure();
        if (!*ended) act(passed);  // It ends only under the GIL, so `this` is still there.
        PyGILState_Release(state);
      }
    }).detach();
  }
  ~RunBounds() { end(); }

  Passed end() {
    *ended_ = true;
    return passed_;
  }

 private:
  void act(Passed passed) {
    CollectorPause pause;
    if (passed == kNone && !is_cancelled_().cast<bool>()) return;
    passed_ = passed;
    terminate_();
    end();
  }

  py::object terminate_, is_cancelled_;
  std::shared_ptr<std::atomic<bool>> ended_ = std::make_shared<std::atomic<bool>>(false);
  Passed passed_ = kNone;
};

}  // namespace

void bind_run_bounds(py::module_& module) {
  py::class_<RunBounds> bounds(module, "RunBounds");
  py::enum_<RunBounds::Passed>(bounds, "Passed")
      .value("NONE", RunBounds::kNone)
      .value("TIME", RunBounds::kTime)
      .value("MEMORY", RunBounds::kMemory);
  bounds.def(py::init<py::object, py::object, double, int64_t>()).def("end", &RunBounds::end);
}

}  // namespace ortrocm
