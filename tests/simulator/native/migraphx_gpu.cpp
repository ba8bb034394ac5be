// A stand-in for MIGraphX's GPU target, which allocates for itself.
#include <cstdio>

#include "state.h"

extern "C" {

int hipMemGetInfo(size_t*, size_t*);
int hipMalloc(void**, size_t);
int hipFree(void*);
int hipHostMalloc(void**, size_t, unsigned);
int hipHostFree(void*);

// Gives up if the request is above `free`; takes host memory if it fits and hipMalloc then fails.
void* gpu_allocate(size_t size, bool* on_host) {
  size_t free, total;
  if (hipMemGetInfo(&free, &total) != 0 || size > free) return nullptr;
  void* pointer = nullptr;
  *on_host = hipMalloc(&pointer, size) != 0;
  if (*on_host) ++driver().host_spills, hipHostMalloc(&pointer, size, 0);
  return pointer;
}

void gpu_release(void* pointer, bool on_host) { on_host ? hipHostFree(pointer) : hipFree(pointer); }
}
