#include "guard.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "../../vendor_api.h"
#include "parent.h"

namespace ortrocm::compiler {
namespace {

using namespace hip_api;

// The driver hands out whole pages, and small allocations share one.
constexpr uint64_t kPage = 2 << 20;

struct Pages {
  uint64_t size;
  size_t allocations;
};

void* hip = nullptr;
uint64_t gpu_size = 0, held = 0;
std::recursive_mutex mutex;
std::map<void*, uintptr_t> starts;
std::map<uintptr_t, Pages> pages;

template <class Function>
Function* real(const char* name) {
  void* function = hip ? dlsym(hip, name) : nullptr;
  if (!function) finish(Message::kUnable, std::string("HIP lacks ") + name);
  return reinterpret_cast<Function*>(function);
}

bool is_wanted(int ordinal, const WantedGpu& wanted) {
  char address[64] = "";
  Properties properties{};
  return !real<DeviceGetPCIBusId>("hipDeviceGetPCIBusId")(address, sizeof address, ordinal) &&
         !real<GetDeviceProperties>("hipGetDevicePropertiesR0600")(&properties, ordinal) &&
         address == wanted.address && properties.arch == wanted.arch;
}

// A refusal ends the job. MIGraphX would take host memory instead, and time its kernels on that.
int allocate(void** pointer, size_t size) {
  std::lock_guard lock(mutex);
  uint64_t charge = (size / kPage + (size % kPage != 0)) * kPage;
  book(held + charge);
  int status = real<Malloc>("hipMalloc")(pointer, size);
  if (status == kOutOfMemory) finish(Message::kUnable, "the GPU is full");
  if (status != kSuccess || size == 0) return status;
  auto start = reinterpret_cast<uintptr_t>(*pointer);
  if (size < kPage) start -= start % kPage;
  auto [entry, is_new] = pages.emplace(start, Pages{charge, 0});
  ++entry->second.allocations;
  starts[*pointer] = start;
  is_new ? void(held += charge) : book(held);
  return status;
}

int release(void* pointer) {
  std::lock_guard lock(mutex);
  int status = real<Free>("hipFree")(pointer);
  auto start = starts.extract(pointer);
  if (start && --pages.at(start.mapped()).allocations == 0)
    book(held -= pages.extract(start.mapped()).mapped().size);
  return status;
}

}  // namespace

// The program may have changed the variables that hide and order GPUs since its own HIP started.
void start_gpu(void* library, const WantedGpu& wanted, uint64_t total) {
  hip = library, gpu_size = total;
  int count = 0;
  real<GetDeviceCount>("hipGetDeviceCount")(&count);
  for (int step = 0; step < count; ++step) {
    int ordinal = (wanted.ordinal + step) % count;
    if (is_wanted(ordinal, wanted) && real<SetDevice>("hipSetDevice")(ordinal) == kSuccess) return;
  }
  finish(Message::kUnable, "its HIP lists no " + wanted.arch + " at " + wanted.address);
}

}  // namespace ortrocm::compiler

#pragma GCC visibility push(default)
extern "C" {

int hipMalloc(void** pointer, size_t size) { return ortrocm::compiler::allocate(pointer, size); }

int hipFree(void* pointer) { return ortrocm::compiler::release(pointer); }

// As in the parent, MIGraphX is told that all is free, so that a shortage shows in hipMalloc.
int hipMemGetInfo(size_t* free, size_t* total) {
  for (size_t* figure : {free, total})
    if (figure) *figure = ortrocm::compiler::gpu_size;
  return ortrocm::hip_api::kSuccess;
}
}
#pragma GCC visibility pop
