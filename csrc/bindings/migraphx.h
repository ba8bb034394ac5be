#pragma once

#include "../memory/call.h"
#include "bindings.h"

namespace ortrocm {

void bind_migraphx(py::module_& module);

// Whether this thread is in the midst of that model's provider, which cannot be entered again.
bool is_advising_on(const memory::Model& model);

}  // namespace ortrocm
