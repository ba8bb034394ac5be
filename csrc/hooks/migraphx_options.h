// Records what a provider sets on MIGraphX's targets and options, which have no getters.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "migraphx_functions.h"

namespace ortrocm::hooks::migraphx {

// All that has been set on one of MIGraphX's objects.
struct Options {
  std::map<std::string, std::string> settings;
  std::map<std::string, std::vector<size_t>> shapes;  // of inputs, by name
  std::string folder;                                 // of external weights
};

// Empty for an object that was made before the hooks were in place.
std::optional<Options> recorded_options(const void* object);

// Calls `parse` with new options for parsing, which have all that was set on the provider's.
int with_onnx_options(const Options& recorded, const std::function<int(void*)>& parse);

std::vector<Hook> option_hooks();

}  // namespace ortrocm::hooks::migraphx
