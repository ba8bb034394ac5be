// ortrocm._guard: a module of its own, so that ORTROCM_GUARD=0 loads none of it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../fast_method.h"
#include "hooks.h"
#include "scope.h"

namespace py = pybind11;
using namespace ortrocm;
using namespace ortrocm::guard;

namespace {

// call(function, arguments): with this thread's allocations charged to the account.
PyObject* call(const std::shared_ptr<Account>& account, PyObject* const* arguments,
               Py_ssize_t count) {
  if (count != 2 || !PyTuple_Check(arguments[1]))
    return PyErr_Format(PyExc_TypeError, "call() takes a function and a tuple");
  refresh();
  enter(account);
  PyObject* result = PyObject_Call(arguments[0], arguments[1], nullptr);
  leave();
  publish(*account);
  if (result) account->starved = false;
  return result;
}

}  // namespace

PYBIND11_MODULE(_guard, module) {
  py::module_::import("ortrocm._native");  // for its Hip and Gauge types

  module.def("install", [](const Hip& hip, std::vector<std::optional<Gauge>> gauges,
                           std::vector<std::string> allocators, std::string thread_starter) {
    install(hip, {std::move(gauges), std::move(allocators), std::move(thread_starter)});
  });
  module.def("unguarded", &unguarded);

  py::class_<Budget, std::shared_ptr<Budget>>(module, "Budget")
      .def(py::init<>())
      .def("set_limit",
           [](Budget& budget, std::optional<uint64_t> limit) {
             budget.limit = limit.value_or(kUnlimited);
           })
      .def_property_readonly("held", [](const Budget& budget) { return budget.booked.load(); });

  py::class_<Account, std::shared_ptr<Account>>(module, "Account", py::buffer_protocol())
      .def(py::init([](std::optional<uint64_t> limit, std::shared_ptr<Budget> shared) {
        return std::make_shared<Account>(limit.value_or(kUnlimited), std::move(shared));
      }))
      .def_property_readonly("held", [](const Account& account) { return account.held.load(); })
      .def_buffer([](Account& account) {  // `held`, for the lane
        return py::buffer_info(reinterpret_cast<const uint64_t*>(&account.held), 1, true);
      })
      .def_property_readonly("peak", [](const Account& account) { return account.peak.load(); })
      .def_property_readonly("refused",
                             [](const Account& account) { return account.refused.load(); })
      .def_property_readonly("starved",
                             [](const Account& account) { return account.starved.load(); })
      .def("publish", [](Account& account, int file, int64_t offset,
                         bool at_once) { set_notice(account, {file, offset, at_once}); })
      .def("stop_publishing", [](Account& account) { set_notice(account, {}); })
      .def_property_readonly("call", bound<Account, call>);
}
