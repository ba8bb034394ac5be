// The usual run's way through a session's gate. In Python its few steps add a third to a small run.
#pragma once

#include <pybind11/pybind11.h>

namespace ortrocm {

void bind_lane(pybind11::module_& module);

}  // namespace ortrocm
