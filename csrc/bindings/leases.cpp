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

}  // namespace

void bind_leases(py::module_& module) {
  py::class_<Leases>(module, "Leases")
      .def(py::init<>())
      .def("__enter__", &Leases::take)
      .def("__exit__",
           [](Leases& leases, py::handle, py::handle, py::handle) { leases.give_back(); })
      .def("when_idle", &Leases::when_idle)
      .def("forget_other_threads", &Leases::forget_other_threads)
      .def_property_readonly("count", &Leases::count)
      .def_property_readonly("mine", &Leases::mine);
}

}  // namespace ortrocm
