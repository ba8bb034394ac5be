// A stand-in for libamdhip64 with ROCm 7's sticky errors. Kernels do nothing; memory is real.
#include <pthread.h>

#include <sstream>
#include <unordered_map>
#include <utility>
#include <vector>

#include "memory.h"

#ifndef COPY
#define COPY 0  // 1 builds a second copy, as PyTorch's wheels bundle
#endif

namespace {

enum { kInvalidValue = 1, kOutOfMemory = 2, kNoDevice = 100, kInvalidDevice = 101 };

thread_local int current_device = 0;
thread_local int last_error = 0;
bool forked = false, exiting = false;

int fail(int error) { return last_error = error; }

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

struct Runtime {
  std::vector<int> nodes;
  Process& process = register_process();
  std::unordered_map<void*, std::pair<int, size_t>> allocations;

  Runtime() {
    ++driver().starts;
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
    atexit([] { exiting = true; });
    bool wsl = open("/dev/dxg", O_RDWR | O_CLOEXEC) >= 0;
    if (!wsl && open("/dev/kfd", O_RDWR | O_CLOEXEC) < 0) return;
    for (int node = 0; node < driver().gpu_count; ++node) {
      auto path = "/dev/dri/renderD" + std::to_string(driver().gpus[node].render_minor);
      if (wsl || access(path.c_str(), F_OK) == 0) nodes.push_back(node);
    }
    const char* mask = getenv("HIP_VISIBLE_DEVICES");
    nodes = filtered(nodes, getenv("ROCR_VISIBLE_DEVICES"));
    nodes = filtered(nodes, mask ? mask : getenv("CUDA_VISIBLE_DEVICES"));
    auto rejected = [](int node) { return driver().gpus[node].rejected != 0; };
    nodes.erase(std::remove_if(nodes.begin(), nodes.end(), rejected), nodes.end());
  }

  Gpu* gpu(int ordinal) {
    return size_t(ordinal) < nodes.size() ? &driver().gpus[nodes[ordinal]] : nullptr;
  }
};

Runtime& runtime() {
  static Runtime* instance = new Runtime;
  ++driver().calls_by_copy[COPY];
  driver().calls_after_fork += forked;
  driver().calls_at_exit += exiting;
  return *instance;
}

bool allocation_fault() {
  Driver& d = driver();
  if (d.failing_allocation == 0 || --d.failing_allocation > 0) return false;
  if (d.failures_in_a_row > 1) --d.failures_in_a_row, d.failing_allocation = 1;
  return true;
}

int token(void** handle) {
  *handle = reinterpret_cast<void*>(8);
  return 0;
}

template <class T>
void put(char* properties, int offset, T value) {
  memcpy(properties + offset, &value, sizeof value);
}

}  // namespace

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
  return (*count = runtime().nodes.size()) ? 0 : fail(kNoDevice);
}
int hipGetDevice(int* ordinal) {
  return runtime().nodes.empty() ? fail(kNoDevice) : (*ordinal = current_device, 0);
}
int hipSetDevice(int ordinal) {
  Gpu* gpu = runtime().gpu(ordinal);
  if (!gpu) return fail(kInvalidDevice);
  ++gpu->selections;
  return current_device = ordinal, 0;
}
int hipDeviceGetPCIBusId(char* text, int size, int ordinal) {
  Gpu* gpu = runtime().gpu(ordinal);
  if (!gpu || size < 13) return fail(kInvalidValue);
  return strcpy(text, gpu->address), 0;
}
int hipGetDevicePropertiesR0600(char* properties, int ordinal) {
  Gpu* gpu = runtime().gpu(ordinal);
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

int hipMemGetInfo(size_t* free, size_t* total) {
  Gpu* gpu = runtime().gpu(current_device);
  if (!gpu) return fail(kNoDevice);
  if (int delay = driver().mem_info_delay_ms) usleep(delay * 1000);
  if (driver().mem_info_error) return fail(driver().mem_info_error);
  if (forked) return fail(kInvalidValue);
  HostLock lock;
  release_dead_processes();
  *free = driver().mem_info_free == -1 ? available(*gpu) : driver().mem_info_free.load();
  *total = gpu->total;
  return 0;
}

int hipMalloc(void** pointer, size_t size) {
  if (driver().bare_allocations) return *pointer = malloc(16), 0;
  Runtime& hip = runtime();
  Gpu* gpu = hip.gpu(current_device);
  *pointer = nullptr;
  if (!gpu) return fail(kNoDevice);
  if (size == 0) return 0;
  HostLock lock;
  if (size > size_t(available(*gpu))) release_dead_processes();
  if (allocation_fault() || size > size_t(available(*gpu))) return fail(kOutOfMemory);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  hip.allocations[*pointer] = {hip.nodes[current_device], size};
  add_usage(hip.process, hip.nodes[current_device], size);
  ++gpu->allocations;
  return 0;
}

int hipFree(void* pointer) {
  if (driver().bare_allocations) return free(pointer), 0;
  Runtime& hip = runtime();
  if (!pointer) return 0;
  HostLock lock;
  auto entry = hip.allocations.extract(pointer);
  if (!entry) return ++driver().bad_frees, fail(kInvalidValue);
  auto [node, size] = entry.mapped();
  munmap(pointer, size);
  add_usage(hip.process, node, -int64_t(size));
  return 0;
}

int hipHostMalloc(void** pointer, size_t size, unsigned) { return *pointer = calloc(1, size), 0; }
int hipHostFree(void* pointer) { return free(pointer), 0; }

int hipMemcpy(void* to, const void* from, size_t size, int kind) {
  runtime();
  if (kind == 1) driver().bytes_to_device += size;
  if (kind == 2) driver().bytes_to_host += size;
  if (!driver().skip_arithmetic || size < 4096) memmove(to, from, size);
  return 0;
}
int hipMemcpyAsync(void* to, const void* from, size_t size, int kind, void*) {
  return hipMemcpy(to, from, size, kind);
}
int hipMemcpyWithStream(void* to, const void* from, size_t size, int kind, void*) {
  return hipMemcpy(to, from, size, kind);
}
int hipMemset(void* to, int value, size_t size) { return memset(to, value, size), 0; }
int hipMemsetAsync(void* to, int value, size_t size, void*) { return hipMemset(to, value, size); }

int hipStreamCreateWithFlags(void** stream, unsigned) { return token(stream); }
int hipStreamQuery(void*) { return driver().stream_error; }
int hipStreamSynchronize(void*) { return runtime(), 0; }
int hipStreamEndCapture(void*, void** graph) { return token(graph); }
int hipGraphInstantiate(void** graph, void*, void*, char*, size_t) { return token(graph); }
int hipEventCreate(void** event) { return token(event); }
int hipEventCreateWithFlags(void** event, unsigned) { return token(event); }
int hipLaunchHostFunc(void*, void (*function)(void*), void* data) { return function(data), 0; }
}
