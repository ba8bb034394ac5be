// What a memory profiler in LD_PRELOAD does: takes hipMalloc and passes it on.
#include <dlfcn.h>

#include <cstddef>

extern "C" int hipMalloc(void** pointer, size_t size) {
  static void* real = dlsym(dlopen("libamdhip64.so.7", RTLD_LAZY), "hipMalloc");
  return reinterpret_cast<decltype(&hipMalloc)>(real)(pointer, size);
}
