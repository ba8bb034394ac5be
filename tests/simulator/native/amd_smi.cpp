// A stand-in for libamd_smi, for the real amdsmi wheel to bind. It lists GPUs in reverse KFD order.
#include <cstdio>

#include "state.h"

namespace {
bool started = false;
constexpr int kNotInitialised = 32, kVram = 0;

int list(uint32_t* count, void** handles, int size) {
  *count = size;
  for (int i = 0; handles && i < size; ++i) handles[i] = &driver().gpus[size - 1 - i];
  return started ? 0 : kNotInitialised;
}
}  // namespace

extern "C" {

int amdsmi_init(uint64_t) { return started = true, 0; }
int amdsmi_shut_down() { return started = false, 0; }
int amdsmi_get_socket_handles(uint32_t* count, void** handles) { return list(count, handles, 1); }
int amdsmi_get_processor_handles(void*, uint32_t* count, void** handles) {
  return list(count, handles, driver().gpu_count);
}
int amdsmi_get_gpu_bdf_id(Gpu* gpu, uint64_t* id) {
  unsigned bus, function;
  sscanf(gpu->address, "0000:%x:00.%x", &bus, &function);
  return *id = bus << 8 | function, 0;
}
int amdsmi_get_gpu_memory_total(Gpu* gpu, int type, uint64_t* bytes) {
  return *bytes = gpu->integrated && type == kVram ? 512 << 20 : gpu->total.load(), 0;
}
int amdsmi_get_gpu_memory_usage(Gpu* gpu, int, uint64_t* bytes) {
  return *bytes = gpu->held + gpu->other_compute + gpu->graphics, 0;
}
}
