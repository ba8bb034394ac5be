// Preloaded, so that the real hipMemGetInfo fails while `driver.mem_info_error` is set.
//
// HIP takes that figure from ROCr, which asks the kernel. On a kernel too old to answer, ROCr fails
// this one query. Debian's ROCr 7.2.4 has assertions on, and would also abort as it makes a queue
// (GpuAgent::ReserveScratch in amd_gpu_agent.cpp). So the fault is put here, and not in the kernel.
#include <dlfcn.h>

#include "../native/state.h"

extern "C" int hsa_agent_get_info(uint64_t agent, int attribute, void* value) {
  constexpr int kAvailableMemory = 0xA015, kInvalidArgument = 0x1001;
  if (attribute == kAvailableMemory && driver().mem_info_error) return kInvalidArgument;
  static void* real = dlsym(dlopen("libhsa-runtime64.so.1", RTLD_NOW), "hsa_agent_get_info");
  return reinterpret_cast<decltype(&hsa_agent_get_info)>(real)(agent, attribute, value);
}
