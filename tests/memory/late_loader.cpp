// A rocBLAS whose GEMM only opens another library and has it take a workspace, as the real one
// opens hipBLASLt on first use. Load it with RTLD_GLOBAL, before the provider.
#include <dlfcn.h>

#include <cstddef>

extern "C" int rocblas_gemm_ex() {
  void* library = dlopen(LIBRARY, RTLD_LAZY);
  auto* allocate = reinterpret_cast<void* (*)(size_t)>(dlsym(library, "client_allocate"));
  return allocate(WORKSPACE) ? 0 : 1;
}
