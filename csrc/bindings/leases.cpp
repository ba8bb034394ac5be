// Counts the calls that are using something: `with leases: ...`.
//
// It is in C++ because Python can raise KeyboardInterrupt between any two of its own statements,
// which would leave a count too high for good. The GIL guards it, so it has no lock.
#include <algorithm>
#include <utility>
#include <vector>

#include "bindings.h"

namespace ortrocm {
namespace {

class Leases {
 public:
  void take() { threads_.push_back(PyThread_get_thread_ident()); }

  void give_back() {
    auto mine = std::find(threads_.begin(), threads_.end(), PyThread_get_thread_ident());
    if (mine != threads_.end()) threads_.erase(mine);
    if (threads_.empty() && on_idle_) std::exchange(on_idle_, {})();
  }

  // Calls the function now, or when the last lease is given back.
  void when_idle(py::object function) {
    if (threads_.empty())
      function();
    else
      on_idle_ = std::move(function);
  }

  size_t count() const { return threads_.size(); }
  size_t mine() const {
    return std::count(threads_.begin(), threads_.end(), PyThread_get_thread_ident());
  }

  // After a fork only the thread that forked is left.
  void forget_other_threads() { threads_.assign(mine(), PyThread_get_thread_ident()); }

 private:
  std::vector<unsigned long> threads_;
  py::object on_idle_;
};

// Every run takes two leases, and pybind11's dispatch would cost it more than all else here.
template <void (Leases::*method)()>
PyObject* plain_method(PyObject* self, PyObject* const*, Py_ssize_t) {
  try {
    (py::handle(self).cast<Leases&>().*method)();
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
  Py_RETURN_NONE;
}

template <void (Leases::*method)()>
void define_plain(py::handle type, const char* name) {
  auto* function = reinterpret_cast<void (*)()>(plain_method<method>);
  static PyMethodDef definition{name, reinterpret_cast<PyCFunction>(function), METH_FASTCALL, ""};
  type.attr(name) = py::reinterpret_steal<py::object>(
      PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &definition));
}

}  // namespace

void bind_leases(py::module_& module) {
  py::class_<Leases> leases(module, "Leases");
  define_plain<&Leases::take>(leases, "__enter__");
  define_plain<&Leases::give_back>(leases, "__exit__");
  leases.def(py::init<>())
      .def("when_idle", &Leases::when_idle)
      .def("forget_other_threads", &Leases::forget_other_threads)
      .def_property_readonly("count", &Leases::count)
      .def_property_readonly("mine", &Leases::mine);
}

}  // namespace ortrocm
