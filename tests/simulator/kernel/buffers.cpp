#include "buffers.h"

#include "../native/memory.h"

namespace kfd {
namespace {

// VRAM_AVAILABLITY_ALIGN in amdgpu_amdkfd_gpuvm.c, Linux 6.12.
constexpr uint64_t kAvailabilityUnit = 2 << 20;

int sparse_file() {
  int file = memfd_create("gpu", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, 1ull << 56) != 0) {
    perror("the simulated GPU's memory");
    abort();
  }
  return file;
}

std::optional<int> node_of(uint32_t gpu_id) {
  for (int node = 0; node < driver().gpu_count; ++node)
    if (driver().gpus[node].gpu_id == gpu_id) return node;
  return std::nullopt;
}

uint64_t free_vram(int node) {
  release_dead_processes();
  return std::max<int64_t>(0, available(driver().gpus[node]));
}

}  // namespace

Buffers::Buffers() : file_(sparse_file()), process_(register_process()) {}

int Buffers::get_available(kfd_ioctl_get_available_memory_args& args) {
  auto node = node_of(args.gpu_id);
  if (!node) return EINVAL;
  HostLock lock;
  args.available = free_vram(*node) / kAvailabilityUnit * kAvailabilityUnit;
  return 0;
}

int Buffers::allocate(kfd_ioctl_alloc_memory_of_gpu_args& args) {
  auto node = node_of(args.gpu_id);
  if (!node || args.size == 0) return EINVAL;
  bool vram = args.flags & KFD_IOC_ALLOC_MEM_FLAGS_VRAM;
  if (vram && !take_vram(*node, args.size)) return ENOMEM;

  std::lock_guard lock(mutex_);
  if (args.flags & KFD_IOC_ALLOC_MEM_FLAGS_USERPTR)
    pinned_[args.va_addr] = {.host_address = args.mmap_offset, .size = args.size};
  args.handle = args.mmap_offset = next_offset_;
  next_offset_ += args.size;  // ROCr asks for whole pages
  buffers_[args.handle] = {args.va_addr, args.size, vram ? node : std::nullopt};
  return 0;
}

int Buffers::release(kfd_ioctl_free_memory_of_gpu_args& args) {
  std::lock_guard lock(mutex_);
  auto entry = buffers_.extract(args.handle);
  if (!entry) return EINVAL;
  const Buffer& buffer = entry.mapped();
  pinned_.erase(buffer.address);
  if (buffer.vram_node) {
    HostLock host_lock;
    add_usage(process_, *buffer.vram_node, -int64_t(buffer.size));
  }
  int give_pages_back = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
  return fallocate(file_, give_pages_back, args.handle, buffer.size) == 0 ? 0 : errno;
}

char* Buffers::on_host(uint64_t address) {
  std::lock_guard lock(mutex_);
  if (auto next = pinned_.upper_bound(address); next != pinned_.begin()) {
    auto& [start, range] = *std::prev(next);
    if (address - start < range.size) return pointer<char>(range.host_address + (address - start));
  }
  return pointer<char>(address);
}

bool Buffers::take_vram(int node, uint64_t size) {
  HostLock lock;
  if (size > free_vram(node)) return false;
  add_usage(process_, node, size);
  ++driver().gpus[node].allocations;
  return true;
}

Buffers& buffers() {
  static auto* instance = new Buffers;
  return *instance;
}

}  // namespace kfd
