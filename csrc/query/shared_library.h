#pragma once

#include <dlfcn.h>

#include <string>
#include <vector>

#include "memory.h"

namespace ortrocm {

// A library opened at run time. It is never closed: GPU runtimes do not survive unloading.
class SharedLibrary {
 public:
  // Opens the first candidate that loads, or fails with the loader's message for each.
  explicit SharedLibrary(const std::vector<std::string>& candidates, int binding = RTLD_LAZY);

  template <class Function>
  Function* optional(const char* name) const {
    return reinterpret_cast<Function*>(find(name));
  }

  template <class Function>
  Function* required(const char* name) const {
    if (auto* function = optional<Function>(name)) return function;
    throw Failure(path_ + " has no " + name);
  }

 private:
  void* find(const char* name) const;

  void* handle_ = nullptr;
  std::string path_;
};

// The file that holds an address; empty if there is none.
std::string library_at(const void* address);

// The definition that every library loaded from now on binds to, if there is one.
void* global_symbol(const char* name);

// The definition in a library that is loaded already under this soname or path, if there is one.
void* loaded_symbol(const char* library, const char* name);

}  // namespace ortrocm
