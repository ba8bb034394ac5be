#include "shared_library.h"

#include <dlfcn.h>

#include <cstring>

namespace ortrocm {

SharedLibrary::SharedLibrary(const std::vector<std::string>& candidates, int binding) {
  std::string broken, absent;
  for (const auto& candidate : candidates) {
    if ((handle_ = dlopen(candidate.c_str(), binding | RTLD_LOCAL))) {
      path_ = candidate;
      return;
    }
    std::string message = dlerror();
    if (message.rfind(candidate + ": ", 0) == 0 && strstr(message.c_str(), "No such file"))
      absent += (absent.empty() ? "not found as " : ", ") + candidate;
    else
      broken += (broken.empty() ? "" : "; ") + message;
  }
  throw Failure("cannot load the library: " + broken +
                (broken.empty() || absent.empty() ? "" : "; ") + absent);
}

void* SharedLibrary::find(const char* name) const { return dlsym(handle_, name); }

std::string library_at(const void* address) {
  Dl_info info;
  return address && dladdr(address, &info) && info.dli_fname ? info.dli_fname : "";
}

void* global_symbol(const char* name) {
  static void* program = dlopen(nullptr, RTLD_LAZY);
  return dlsym(program, name);
}

void* loaded_symbol(const char* library, const char* name) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  return handle ? dlsym(handle, name) : nullptr;
}

}  // namespace ortrocm
