// Shows ONNX Runtime other ORT_* variables on one thread, since the environment is everybody's.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace ortrocm::hooks {

using Variables = std::map<std::string, std::string>;

// Unless null, these are all the ORT_* variables that hooked libraries find on this thread.
inline thread_local const Variables* shown_variables = nullptr;

// Hooks getenv in the libraries whose file names start so. It takes the loader's lock.
void hook_getenv(const std::vector<std::string>& prefixes);

}  // namespace ortrocm::hooks
