// Any other library that uses HIP through its import table, as PyTorch and MIOpen do.
#include "hip_api.h"

extern "C" {

void* client_allocate(size_t size) {
  void* pointer = nullptr;
  return hipMalloc(&pointer, size) == 0 ? pointer : nullptr;
}
int client_release(void* pointer) { return hipFree(pointer); }
long client_free_memory() {
  size_t free, total;
  return hipMemGetInfo(&free, &total) == 0 ? long(free) : -1;
}
void client_churn(long times) {
  while (times--) client_release(client_allocate(256));
}
}
