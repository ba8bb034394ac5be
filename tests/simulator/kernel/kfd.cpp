// The system calls by which ROCr reaches the kernel: ioctl on /dev/kfd, and mmap of a device node.
// The requests are those of include/uapi/linux/kfd_ioctl.h in Linux 6.12.
#include "kfd.h"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <climits>
#include <cstdlib>
#include <mutex>

#include "../native/state.h"
#include "buffers.h"
#include "events.h"
#include "queues.h"

namespace kfd {
namespace {

// The process that opened the driver. A forked child inherits the descriptor, but may not use it.
std::atomic<pid_t> owner = 0;

bool is_owner() {
  static std::once_flag opened;
  std::call_once(opened, [] {
    ++driver().starts;
    buffers();
    owner = getpid();
  });
  return owner == getpid();
}

int get_version(kfd_ioctl_get_version_args& args) {
  args.major_version = 1;
  args.minor_version = minor_version();
  return 0;
}

int get_clock_counters(kfd_ioctl_get_clock_counters_args& args) {
  args.gpu_clock_counter = args.cpu_clock_counter = args.system_clock_counter = nanoseconds();
  args.system_clock_freq = 1'000'000'000;
  return 0;
}

// Every GPU since gfx9 has this layout (kfd_init_apertures_v9 in kfd_flat_memory.c).
int get_apertures(kfd_ioctl_get_process_apertures_new_args& args) {
  constexpr uint64_t kLds = 1ull << 48, kScratch = 2ull << 48, kLastOffset = UINT32_MAX;
  auto* apertures = pointer<kfd_process_device_apertures>(args.kfd_process_device_apertures_ptr);
  uint32_t count = driver().gpu_count;
  args.num_of_nodes = args.num_of_nodes ? std::min(args.num_of_nodes, count) : count;
  for (uint32_t node = 0; apertures && node < args.num_of_nodes; ++node) {
    apertures[node] = {.lds_base = kLds,
                       .lds_limit = kLds + kLastOffset,
                       .scratch_base = kScratch,
                       .scratch_limit = kScratch + kLastOffset,
                       .gpuvm_base = 0x10000,
                       .gpuvm_limit = (1ull << 47) - 1,
                       .gpu_id = uint32_t(driver().gpus[node].gpu_id)};
  }
  return 0;
}

// The GPU shares the process's address space, so there are no page tables to change.
template <class Args>
int change_mapping(Args& args) {
  args.n_success = args.n_devices;
  return 0;
}

int set_xnack_mode(kfd_ioctl_set_xnack_mode_args& args) {
  if (args.xnack_enabled > 0) return EPERM;
  args.xnack_enabled = 0;  // a negative value asks for the mode
  return 0;
}

// An ioctl's argument, as the struct that its handler takes.
struct Argument {
  void* address;
  template <class Args>
  operator Args&() const {
    return *static_cast<Args*>(address);
  }
};

// Returns 0 or an errno. Like the kernel, it goes by a request's number and not by its size.
int handle(unsigned long request, Argument args) {
  if (!is_owner()) return EBADF;
  switch (_IOC_NR(request)) {
    case _IOC_NR(AMDKFD_IOC_GET_VERSION):
      return get_version(args);
    case _IOC_NR(AMDKFD_IOC_GET_CLOCK_COUNTERS):
      return get_clock_counters(args);
    case _IOC_NR(AMDKFD_IOC_GET_PROCESS_APERTURES_NEW):
      return get_apertures(args);
    case _IOC_NR(AMDKFD_IOC_SET_XNACK_MODE):
      return set_xnack_mode(args);

    case _IOC_NR(AMDKFD_IOC_AVAILABLE_MEMORY):
      return minor_version() >= 9 ? buffers().get_available(args) : EINVAL;
    case _IOC_NR(AMDKFD_IOC_ALLOC_MEMORY_OF_GPU):
      return buffers().allocate(args);
    case _IOC_NR(AMDKFD_IOC_FREE_MEMORY_OF_GPU):
      return buffers().release(args);
    case _IOC_NR(AMDKFD_IOC_MAP_MEMORY_TO_GPU):
      return change_mapping<kfd_ioctl_map_memory_to_gpu_args>(args);
    case _IOC_NR(AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU):
      return change_mapping<kfd_ioctl_unmap_memory_from_gpu_args>(args);

    case _IOC_NR(AMDKFD_IOC_CREATE_EVENT):
      return events().create(args);
    case _IOC_NR(AMDKFD_IOC_DESTROY_EVENT):
      return events().destroy(args);
    case _IOC_NR(AMDKFD_IOC_SET_EVENT):
      return events().set(args);
    case _IOC_NR(AMDKFD_IOC_RESET_EVENT):
      return events().reset(args);
    case _IOC_NR(AMDKFD_IOC_WAIT_EVENTS):
      return events().wait(args);

    case _IOC_NR(AMDKFD_IOC_CREATE_QUEUE):
      return queues().create(args);
    case _IOC_NR(AMDKFD_IOC_DESTROY_QUEUE):
      return queues().destroy(args);

    // These set up hardware that is not simulated.
    case _IOC_NR(AMDKFD_IOC_ACQUIRE_VM):
    case _IOC_NR(AMDKFD_IOC_GET_TILE_CONFIG):
    case _IOC_NR(AMDKFD_IOC_RUNTIME_ENABLE):
    case _IOC_NR(AMDKFD_IOC_SET_CU_MASK):
    case _IOC_NR(AMDKFD_IOC_SET_MEMORY_POLICY):
    case _IOC_NR(AMDKFD_IOC_SET_SCRATCH_BACKING_VA):
    case _IOC_NR(AMDKFD_IOC_SET_TRAP_HANDLER):
    case _IOC_NR(AMDKFD_IOC_UPDATE_QUEUE):
      return 0;
    default:
      return EINVAL;
  }
}

// The simulator's device nodes are plain files, so only their paths tell them apart.
bool is_device_node(int file) {
  std::string path = path_of(file);
  return path == "/dev/kfd" || path.starts_with("/dev/dri/");
}

}  // namespace

uint32_t minor_version() {
  static uint32_t version = atoi(getenv("SIMULATED_KFD_MINOR"));
  return version;
}

std::string path_of(int file) {
  char path[PATH_MAX];
  ssize_t length = readlink(("/proc/self/fd/" + std::to_string(file)).c_str(), path, sizeof path);
  return length < 0 ? "" : std::string(path, length);
}

}  // namespace kfd

EXPORT int ioctl(int file, unsigned long request, void* argument) {
  if (_IOC_TYPE(request) != AMDKFD_IOCTL_BASE || kfd::path_of(file) != "/dev/kfd")
    return syscall(SYS_ioctl, file, request, argument);
  int error = kfd::handle(request, {argument});
  if (error) errno = error;
  return error ? -1 : 0;
}

EXPORT void* mmap(void* address, size_t size, int protection, int flags, int file, off_t offset) {
  if (kfd::owner && file >= 0 && flags & MAP_SHARED && kfd::is_device_node(file)) {
    // ROCr maps VRAM with no access for the CPU, but here the CPU does the GPU's work.
    protection = PROT_READ | PROT_WRITE;
    file = kfd::buffers().file();
  }
  return kfd::pointer<void>(syscall(SYS_mmap, address, size, protection, flags, file, offset));
}
