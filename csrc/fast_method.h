// Methods that every run pays for. pybind11's dispatch would triple their cost.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>

namespace ortrocm {

template <class Self>
using FastMethod = PyObject* (*)(const std::shared_ptr<Self>&, PyObject* const*, Py_ssize_t);

// A plain C function that is bound to `self`, and keeps it alive.
template <class Self, FastMethod<Self> method>
pybind11::object bound(const std::shared_ptr<Self>& self) {
  using Holder = std::shared_ptr<Self>;
  auto* call = +[](PyObject* capsule, PyObject* const* arguments, Py_ssize_t count) {
    return method(*static_cast<Holder*>(PyCapsule_GetPointer(capsule, nullptr)), arguments, count);
  };
  static PyMethodDef definition{"method", PyCFunction(reinterpret_cast<void (*)()>(call)),
                                METH_FASTCALL, nullptr};
  pybind11::capsule capsule(new Holder(self),
                            [](void* copy) { delete static_cast<Holder*>(copy); });
  return pybind11::reinterpret_steal<pybind11::object>(PyCFunction_New(&definition, capsule.ptr()));
}

}  // namespace ortrocm
