// The guard: what hooked libraries call in place of HIP.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "../query/gauge.h"
#include "../query/hip.h"

namespace ortrocm::hooks {

// How a library takes a shortage, which decides how it is told of one.
enum class LibraryKind {
  // It passes a refusal on as an error, and sizes its workspaces by hipMemGetInfo.
  kProvider,
  // MIGraphX: up to ROCm 6.4 it gives up by itself if hipMemGetInfo says too little, and the
  // shortage would then look like any other error. So it is told that all is free.
  kCompiler,
  // BLAS and MIOpen: a refusal ends the process. hipblasLtCreate calls exit(1), and MIGraphX uses
  // the handle of a failed rocblas_create_handle.
  kFragile,
};

struct Library {
  std::string prefix;  // of its file name
  LibraryKind kind;
};

struct Setup {
  std::vector<std::optional<Gauge>> gauges;  // by HIP ordinal, for when hipMemGetInfo fails
  std::vector<Library> libraries;            // the first that matches counts
  std::string thread_starter;                // the prefix of the one that starts a model's threads
};

// Tries an allocation as MIGraphX would make it, so that a refusal is recorded on the current call.
bool could_allocate(size_t size);

// Hooks the libraries that are loaded, and those that will be. The first call decides the setup and
// the copy of HIP. Returns the paths of listed libraries whose hipMalloc calls go somewhere else.
// It takes the loader's lock, and must not run on two threads at once.
std::vector<std::string> install(const Hip& hip, Setup setup);

}  // namespace ortrocm::hooks
