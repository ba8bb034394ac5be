#include "lane.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <string_view>

#include "fast_method.h"

namespace py = pybind11;

namespace ortrocm {
namespace {

// The terms on which a run may pass. Python chooses them.
struct Terms {
  py::object through;  // calls (function, arguments)
  uint64_t smallest_input, largest_input, most_held;
  const std::atomic<uint64_t>* held;  // may be null; `through` keeps it alive
};

// The GIL guards all of it.
struct Lane {
  py::list inside, owners;  // the gate's, of thread ids
  std::optional<Terms> terms;
};

// As arena.input_size, for a dict of arrays. Asking for their buffers would take twice as long.
std::optional<uint64_t> input_size(PyObject* feed) {
  static PyObject* name = PyUnicode_InternFromString("shape");
  if (!PyDict_CheckExact(feed)) return std::nullopt;
  uint64_t size = 0;
  PyObject* value;
  for (Py_ssize_t position = 0; PyDict_Next(feed, &position, nullptr, &value);) {
    if (std::string_view(Py_TYPE(value)->tp_name) != "numpy.ndarray") return std::nullopt;
    auto shape = py::reinterpret_steal<py::object>(PyObject_GetAttr(value, name));
    if (!shape || !PyTuple_Check(shape.ptr())) return PyErr_Clear(), std::nullopt;
    uint64_t count = 1, longest = 1;
    for (Py_ssize_t axis = 0; axis < PyTuple_GET_SIZE(shape.ptr()); ++axis) {
      uint64_t length = PyLong_AsSsize_t(PyTuple_GET_ITEM(shape.ptr(), axis));
      count *= length;
      longest = std::max(longest, length);
    }
    size += count * longest;
  }
  return size;
}

bool admits(const Lane& lane, PyObject* feed) {
  auto size = input_size(feed);
  const auto& terms = lane.terms;
  return size && terms && lane.owners.empty() && terms->smallest_input <= *size &&
         *size <= terms->largest_input && (!terms->held || *terms->held <= terms->most_held);
}

void leave(const py::list& inside, unsigned long thread) {
  py::error_scope pending;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(inside.ptr()); ++i)
    if (PyLong_AsUnsignedLong(PyList_GET_ITEM(inside.ptr(), i)) == thread)
      return void(PyList_SetSlice(inside.ptr(), i, i + 1, nullptr));
}

// take(function, arguments, feed): the call's result, or NotImplemented if it was not made.
PyObject* take(const std::shared_ptr<Lane>& self, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 3) return PyErr_Format(PyExc_TypeError, "take() takes three arguments");
  const Lane& lane = *self;
  if (!lane.terms || !admits(lane, arguments[2])) Py_RETURN_NOTIMPLEMENTED;
  unsigned long thread = PyThread_get_thread_ident();
  // Raw references: a daemon thread is ended inside the call, and must not then touch Python.
  PyObject* id = PyLong_FromUnsignedLong(thread);
  int failed = !id || PyList_Append(lane.inside.ptr(), id) != 0;
  Py_XDECREF(id);
  if (failed) return nullptr;
  PyObject* through = Py_NewRef(lane.terms->through.ptr());
  PyObject* result = PyObject_Vectorcall(through, arguments, 2, nullptr);
  Py_DECREF(through);
  leave(lane.inside, thread);
  return result;
}

}  // namespace

void bind_lane(py::module_& module) {
  py::class_<Lane, std::shared_ptr<Lane>>(module, "Lane")
      .def(py::init<py::list, py::list>())
      .def("open",
           [](Lane& lane, py::object through, uint64_t smallest, uint64_t largest,
              uint64_t most_held, std::optional<py::buffer> held) {
             void* counter = held ? held->request().ptr : nullptr;
             lane.terms = {through, smallest, largest, most_held,
                           static_cast<std::atomic<uint64_t>*>(counter)};
           })
      .def("close", [](Lane& lane) { lane.terms.reset(); })
      .def_property_readonly("take", bound<Lane, take>);
}

}  // namespace ortrocm
