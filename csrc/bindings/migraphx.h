#pragma once

#include "bindings.h"

namespace ortrocm {

void bind_migraphx(py::module_& module);

}  // namespace ortrocm
