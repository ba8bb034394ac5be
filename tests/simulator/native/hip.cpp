// A stand-in for libamdhip64 with ROCm 7's sticky errors. Kernels do nothing; memory is real.
// This part starts the runtime and describes its devices.
#include <pthread.h>

#include <sstream>

#include "hip_runtime.h"

#ifndef COPY
#define COPY 0  // 1 builds a second copy, as PyTorch's wheels bundle
#endif

namespace {

thread_local int current_device = 0;
thread_local int last_error = 0;
bool forked = false, exiting = false;

// Plain index lists and whole UUIDs only: the full rules are the product's to get right.
std::vector<int> filtered(const std::vector<int>& nodes, const char* mask) {
  if (!mask) return nodes;
  std::vector<int> kept;
  std::istringstream tokens(mask);
  for (std::string token; getline(tokens, token, ',');) {
    size_t i = 0;
    while (i < nodes.size() && token != std::to_string(i) &&
           token != std::string("GPU-") + driver().gpus[nodes[i]].uuid)
      ++i;
    if (i == nodes.size()) break;
    kept.push_back(nodes[i]);
  }
  return kept;
}

std::vector<int> visible_nodes() {
  std::vector<int> nodes;
  const char* detection = getenv("HSA_ENABLE_DXG_DETECTION");
  bool detects = detection ? std::string(detection) == "1" : !driver().dxg_is_opt_in;
  bool wsl = detects && open("/dev/dxg", O_RDWR | O_CLOEXEC) >= 0;
  if (!wsl && open("/dev/kfd", O_RDWR | O_CLOEXEC) < 0) return nodes;
  for (int node = 0; node < driver().gpu_count; ++node) {
    auto path = "/dev/dri/renderD" + std::to_string(driver().gpus[node].render_minor);
    if (wsl || access(path.c_str(), F_OK) == 0) nodes.push_back(node);
  }
  const char* mask = getenv("HIP_VISIBLE_DEVICES");
  nodes = filtered(nodes, getenv("ROCR_VISIBLE_DEVICES"));
  return filtered(nodes, mask ? mask : getenv("CUDA_VISIBLE_DEVICES"));
}

Gpu* gpu_at(int ordinal) {
  Device* device = runtime().device(ordinal);
  return device ? &device->gpu() : nullptr;
}

template <class T>
void put(char* properties, int offset, T value) {
  memcpy(properties + offset, &value, sizeof value);
}

}  // namespace

Runtime::Runtime() {
  ++driver().starts;
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  atexit([] { exiting = true; });
  for (int node : visible_nodes())
    if (!driver().gpus[node].rejected) devices.emplace_back(process, node);
}

Runtime& runtime() {
  static Runtime* instance = new Runtime;
  ++driver().calls_by_copy[COPY];
  driver().calls_after_fork += forked;
  driver().calls_at_exit += exiting;
  return *instance;
}

bool in_forked_child() { return forked; }
int current_ordinal() { return current_device; }
int fail(int error) { return last_error = error; }

extern "C" {

int hipGetLastError() { return runtime(), std::exchange(last_error, 0); }
int hipPeekAtLastError() { return runtime(), last_error; }
const char* hipGetErrorName(int error) {
  return error == kInvalidValue  ? "hipErrorInvalidValue"
         : error == kOutOfMemory ? "hipErrorOutOfMemory"
         : error == kNoDevice    ? "hipErrorNoDevice"
                                 : "hipErrorUnknown";
}
const char* hipGetErrorString(int error) { return hipGetErrorName(error); }
int hipRuntimeGetVersion(int* version) { return *version = 70200000, 0; }

int hipGetDeviceCount(int* count) {
  return (*count = runtime().devices.size()) ? 0 : fail(kNoDevice);
}
int hipGetDevice(int* ordinal) {
  return runtime().devices.empty() ? fail(kNoDevice) : (*ordinal = current_device, 0);
}
int hipSetDevice(int ordinal) {
  Gpu* gpu = gpu_at(ordinal);
  if (!gpu) return fail(kInvalidDevice);
  ++gpu->selections;
  return current_device = ordinal, 0;
}
int hipDeviceGetPCIBusId(char* text, int size, int ordinal) {
  Gpu* gpu = gpu_at(ordinal);
  if (!gpu || size < 13) return fail(kInvalidValue);
  return strcpy(text, gpu->address), 0;
}
int hipGetDevicePropertiesR0600(char* properties, int ordinal) {
  Gpu* gpu = gpu_at(ordinal);
  if (!gpu) return fail(kInvalidDevice);
  memset(properties, 0, 1472);
  strcpy(properties, gpu->name);
  memcpy(properties + 256, gpu->uuid, 16);
  put<int64_t>(properties, 288, gpu->total);
  put(properties, 308, 32);
  for (int offset : {320, 324, 328, 332}) put(properties, offset, 1024);
  for (int offset : {336, 340, 344}) put(properties, offset, INT32_MAX);
  put(properties, 360, 10);
  put(properties, 388, 72);
  put<int>(properties, 396, gpu->integrated);
  put(properties, 624, 2048);
  strcpy(properties + 1160, gpu->arch);
  return 0;
}
int hipDeviceGetAttribute(int* value, int, int) { return *value = 1024, 0; }
}
