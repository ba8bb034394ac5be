#pragma once

#include "loaded_library.h"

namespace ortrocm::hooks {

// Has each of the library's failed searches for a MIOpen algorithm recorded on the current model.
void hook_algorithm_searches(const LoadedLibrary& provider);

}  // namespace ortrocm::hooks
