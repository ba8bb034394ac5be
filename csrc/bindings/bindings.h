#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace ortrocm {

namespace py = pybind11;

using WithoutGil = py::call_guard<py::gil_scoped_release>;

void bind_query(py::module_& module);
void bind_memory(py::module_& module);
void bind_ledger(py::module_& module);
void bind_hooks(py::module_& module);
void bind_compiler(py::module_& module);
void bind_leases(py::module_& module);
void bind_background(py::module_& module);
void bind_onnxruntime(py::module_& module);
void bind_model_files(py::module_& module);
void bind_run_bounds(py::module_& module);
void bind_session_log(py::module_& module);

}  // namespace ortrocm
