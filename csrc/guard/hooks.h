// What guarded libraries call in place of HIP.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "../gauge.h"
#include "../hip.h"

namespace ortrocm::guard {

struct Setup {
  std::vector<std::optional<Gauge>> gauges;  // by HIP ordinal, for when hipMemGetInfo fails
  std::vector<std::string> allocators;       // file name prefixes of the libraries to guard
  std::string thread_starter;                // and of the one that starts a session's threads
};

// These three must not run on two threads at once; the GIL sees to that.

// The first call decides which copy of HIP is guarded. Later ones change nothing.
void install(const Hip& hip, Setup setup);

// Takes in the libraries loaded since the last call. Cheap when there are none.
void refresh();

// The paths of chosen libraries whose hipMalloc calls go somewhere else.
std::vector<std::string> unguarded();

}  // namespace ortrocm::guard
