#include "variables.h"

#include <cstdlib>
#include <cstring>

#include "loaded_library.h"

namespace ortrocm::hooks {
namespace {

const char* hooked_getenv(const char* name) {
  if (!shown_variables || strncmp(name, "ORT_", 4) != 0) return getenv(name);
  auto found = shown_variables->find(name);
  return found == shown_variables->end() ? nullptr : found->second.c_str();
}

}  // namespace

void hook_getenv(const std::vector<std::string>& prefixes) {
  for (const auto& library : LoadedLibrary::all())
    for (const auto& prefix : prefixes)
      if (library.file_name().rfind(prefix, 0) == 0)
        library.redirect("getenv", library.target_of("getenv"),
                         reinterpret_cast<void*>(hooked_getenv));
}

}  // namespace ortrocm::hooks
