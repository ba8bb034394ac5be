// The stand-in HIP's memory: allocating, copying and filling. Which calls wait, and for what,
// follows hip_memory.cpp in CLR 6.2.2.
#include "hip_runtime.h"

namespace {

// Host memory that HIP allocated, so that a GPU can copy it with no help from the caller.
class PinnedMemory {
 public:
  struct Range {
    size_t size;
    int ordinal;
  };

  void* allocate(size_t size) {
    void* pointer = calloc(1, size);
    std::lock_guard lock(mutex_);
    if (pointer) ranges_[static_cast<char*>(pointer)] = {size, current_ordinal()};
    return pointer;
  }

  // False if the pointer is not one of these.
  bool release(void* pointer) {
    std::unique_lock lock(mutex_);
    auto range = ranges_.extract(static_cast<char*>(pointer));
    lock.unlock();
    if (!range) return false;
    finish_streams(range.mapped().ordinal);
    free(pointer);
    return true;
  }

  bool contains(const void* pointer) {
    auto address = static_cast<const char*>(pointer);
    std::lock_guard lock(mutex_);
    auto range = ranges_.upper_bound(address);
    if (range == ranges_.begin()) return false;
    --range;
    return address < range->first + range->second.size;
  }

 private:
  std::mutex mutex_;
  std::map<const char*, Range> ranges_;
};

PinnedMemory& pinned() {
  static PinnedMemory* instance = new PinnedMemory;
  return *instance;
}

bool allocation_fault() {
  Driver& d = driver();
  if (d.failing_allocation == 0 || --d.failing_allocation > 0) return false;
  if (d.failures_in_a_row > 1) --d.failures_in_a_row, d.failing_allocation = 1;
  return true;
}

// The ordinal of the device that a pointer was allocated on, or -1.
int owner_of(Runtime& hip, char* pointer) {
  std::lock_guard lock(HostLock::mutex());
  for (size_t ordinal = 0; ordinal < hip.devices.size(); ++ordinal)
    if (hip.devices[ordinal].heap.owns(pointer)) return ordinal;
  return -1;
}

// A copy within the GPU never waits, and one from or to pageable memory always does.
bool copy_waits(void* to, const void* from, int kind, bool asynchronous) {
  if (kind == kDeviceToDevice) return false;
  if (!asynchronous) return true;
  if (kind == kHostToDevice) return !pinned().contains(from);
  return kind != kDeviceToHost || !pinned().contains(to);
}

// Zeroes memory without making its pages resident.
void blank(void* memory, size_t size) {
  char *start = static_cast<char*>(memory), *end = start + size;
  char* first = start + -uintptr_t(start) % 4096;
  char* last = end - uintptr_t(end) % 4096;
  memset(start, 0, first - start);
  madvise(first, last - first, MADV_DONTNEED);
  memset(last, 0, end - last);
}

int copy(void* to, const void* from, size_t size, int kind, void* stream, bool asynchronous) {
  if (size == 0) return 0;
  if (kind == kHostToDevice) driver().bytes_to_device += size;
  if (kind == kDeviceToHost) driver().bytes_to_host += size;
  size_t moved = driver().skip_arithmetic && size >= 4096 ? 0 : size;
  // Whatever lay in an output's memory could read as a NaN, which a padded run takes for a leak.
  if (!moved && kind == kDeviceToHost) blank(to, size);
  return enqueue(
      stream, [=] { memmove(to, from, moved); }, copy_waits(to, from, kind, asynchronous));
}

}  // namespace

// A process's first queue on a GPU takes 140 MiB of scratch, if more than eight times that is
// available (GpuAgent::ReserveScratch, ROCr 6.2). It also takes some 50 KiB, which leave room for
// one block fewer and so are charged here as a block. Neither is given back.
void take_queue_memory(Device& device) {
  constexpr int64_t kScratch = 140 * kMiB;
  Process& process = runtime().process;
  HostLock lock;
  if (std::exchange(device.has_queue, true)) return;
  release_dead_processes();
  if (available(device.gpu()) > 8 * kScratch) add_own(process, device.node, kScratch);
  if (available(device.gpu()) >= kBlock) add_own(process, device.node, kBlock);
}

extern "C" {

int hipMemGetInfo(size_t* free, size_t* total) {
  Device* device = runtime().device(current_ordinal());
  if (!device) return fail(kNoDevice);
  if (driver().mem_info_delay_ms) sleep_for(driver().mem_info_delay_ms, 1000);
  if (driver().mem_info_error) return fail(driver().mem_info_error);
  if (in_forked_child()) return fail(kInvalidValue);
  HostLock lock;
  release_dead_processes();
  // The kernel answers in whole blocks, and ROCr adds those that it has cached.
  int64_t blocks = std::max<int64_t>(0, available(device->gpu())) / kBlock;
  int64_t forced = driver().mem_info_free;
  *free = forced == -1 ? blocks * kBlock + device->heap.cached() : forced;
  *total = device->gpu().total;
  return 0;
}

int hipMalloc(void** pointer, size_t size) {
  if (driver().bare_allocations) return *pointer = malloc(16), 0;
  Device* device = runtime().device(current_ordinal());
  *pointer = nullptr;
  if (!device) return fail(kNoDevice);
  if (size == 0) return 0;
  HostLock lock;
  release_dead_processes();
  if (allocation_fault() || !(*pointer = device->heap.allocate(size))) return fail(kOutOfMemory);
  ++device->gpu().allocations;
  return 0;
}

// It takes pinned memory too, and first waits for every stream of the memory's GPU.
int hipFree(void* pointer) {
  if (driver().bare_allocations) return free(pointer), 0;
  Runtime& hip = runtime();
  if (!pointer || pinned().release(pointer)) return 0;
  char* address = static_cast<char*>(pointer);
  Device* device = nullptr;
  if (int ordinal = owner_of(hip, address); ordinal >= 0) {
    finish_streams(ordinal);
    device = hip.device(ordinal);
  }
  HostLock lock;
  if (!device || !device->heap.owns(address)) return ++driver().bad_frees, fail(kInvalidValue);
  device->heap.release(address);
  ++device->gpu().frees;
  return 0;
}

int hipHostMalloc(void** pointer, size_t size, unsigned) {
  *pointer = size ? pinned().allocate(size) : nullptr;
  return *pointer || !size ? 0 : fail(kOutOfMemory);
}
int hipHostFree(void* pointer) {
  return !pointer || pinned().release(pointer) ? 0 : fail(kInvalidValue);
}

int hipMemcpy(void* to, const void* from, size_t size, int kind) {
  return copy(to, from, size, kind, nullptr, false);
}
int hipMemcpyWithStream(void* to, const void* from, size_t size, int kind, void* stream) {
  return copy(to, from, size, kind, stream, false);
}
// The stream-ordered pool keeps nothing here, as with its default release threshold of 0.
int hipMallocAsync(void** pointer, size_t size, void*) { return hipMalloc(pointer, size); }
int hipFreeAsync(void* pointer, void*) { return hipFree(pointer); }

int hipMemcpyAsync(void* to, const void* from, size_t size, int kind, void* stream) {
  return copy(to, from, size, kind, stream, true);
}
int hipMemcpy2DAsync(char* to, size_t to_pitch, const char* from, size_t from_pitch, size_t width,
                     size_t height, int kind, void* stream) {
  if (driver().skip_arithmetic) return 0;
  auto copy_rows = [=] {
    for (size_t row = 0; row < height; ++row)
      memmove(to + row * to_pitch, from + row * from_pitch, width);
  };
  return enqueue(stream, copy_rows, copy_waits(to, from, kind, true));
}

int hipMemsetAsync(void* to, int value, size_t size, void* stream) {
  return enqueue(stream, [=] { memset(to, value, size); });
}
// Despite its name, it does not wait when it is given the start of an allocation on a GPU.
int hipMemset(void* to, int value, size_t size) {
  bool wait = owner_of(runtime(), static_cast<char*>(to)) < 0;
  return enqueue(nullptr, [=] { memset(to, value, size); }, wait);
}
}
