#include "deferred_signals.h"

#include <signal.h>
#include <unistd.h>

namespace ortrocm {
namespace {

// The functions of `signal` are written in Python, and gevent replaces them. These are neither.
// It does not import, which could run Python: `bind_migraphx` has done that.
py::object signal_function(const char* name) {
  return py::handle(PyImport_AddModule("_signal")).attr(name);
}

}  // namespace

void DeferredSignals::begin() {
  if (std::exchange(begun_, true)) return;
  while (PyErr_CheckSignals() != 0) raised_.emplace();
  py::object handler_of = signal_function("getsignal");
  for (int number = 1; number < NSIG; ++number) {
    py::object handler = handler_of(number);
    if (!PyCallable_Check(handler.ptr())) continue;
    auto due = std::make_shared<bool>(false);
    py::cpp_function stand_in([=, process = getpid()](py::handle signal, py::handle frame) {
      if (getpid() == process)
        *due = true;
      else
        handler(signal, frame);  // another thread has forked, and this call never ends there
    });
    if (!set_handler(number, stand_in)) return;
    swaps_.push_back({number, handler, stand_in, due});
  }
}

bool DeferredSignals::will_raise() const {
  for (const Swap& swap : swaps_)
    if (*swap.due && swap.handler.is(signal_function("default_int_handler"))) return true;
  return raised_.has_value();
}

void DeferredSignals::deliver() {
  for (const Swap& swap : swaps_)
    if (signal_function("getsignal")(swap.number).is(swap.stand_in))
      set_handler(swap.number, swap.handler);
  for (const Swap& swap : swaps_) {
    if (!*swap.due) continue;
    py::handle frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
    PyObject* result =
        PyObject_CallFunction(swap.handler.ptr(), "iO", swap.number, frame ? frame.ptr() : Py_None);
    if (!result) raised_.emplace();
    Py_XDECREF(result);
  }
  if (raised_) throw *raised_;
}

// False on any thread but the main one, which alone runs handlers.
bool DeferredSignals::set_handler(int number, py::handle handler) {
  // Python would also reset the C handler and its flags, which the program may have chosen.
  struct sigaction action;
  sigaction(number, nullptr, &action);
  // No C++ exception is thrown: that may take the loader's lock, whose holder may want the GIL.
  py::object set = signal_function("signal");
  for (;;) {
    if (PyObject* previous = PyObject_CallFunction(set.ptr(), "iO", number, handler.ptr())) {
      Py_DECREF(previous);
      return sigaction(number, &action, nullptr), true;
    }
    if (PyErr_ExceptionMatches(PyExc_ValueError)) return PyErr_Clear(), false;
    raised_.emplace();  // Python runs pending handlers before it changes one
  }
}

}  // namespace ortrocm
