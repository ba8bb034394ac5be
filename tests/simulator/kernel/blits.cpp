#include "blits.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <optional>

#include "buffers.h"

namespace kfd {
namespace {

// The arguments of HIP's own kernels, from rocclr/device/blitcl.cpp in CLR 6.3.
struct HipCopy {
  uint64_t from, to, elements;
  uint32_t odd_bytes, element_bytes;
  uint64_t elements_end;
};
struct HipFill {
  uint64_t to, pattern;
  uint32_t pattern_elements, element_bytes;
  uint64_t end;
};

// Those of ROCr's three, from KernelArgs in its amd_blit_kernel.h. Each works in phases.
template <int kPhases>
struct RocrCopy {
  struct {
    uint64_t from, to;
  } starts[kPhases], end;
};
struct RocrFill {
  uint64_t starts[2], end;
  uint32_t value, work_items;
};

// The names of the kernels that were loaded from code objects, by the address that a packet gives.
class KernelNames {
 public:
  void add(uint64_t kernel, std::string name) {
    std::lock_guard lock(mutex_);
    names_[kernel] = std::move(name);
  }

  std::optional<std::string> find(uint64_t kernel) {
    std::lock_guard lock(mutex_);
    return names_.contains(kernel) ? std::optional(names_[kernel]) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::map<uint64_t, std::string> names_;
};

KernelNames& kernel_names() {
  static auto* instance = new KernelNames;
  return *instance;
}

void run(const HipCopy& args) {
  copy(args.to, args.from, args.elements_end - args.to + args.odd_bytes);
}

void run(const HipFill& args) {
  uint64_t pattern_bytes = args.pattern_elements * args.element_bytes;
  fill(args.to, args.end - args.to, buffers().on_host(args.pattern), pattern_bytes);
}

template <int kPhases>
void run(const RocrCopy<kPhases>& args) {
  copy(args.starts[0].to, args.starts[0].from, args.end.to - args.starts[0].to);
}

void run(const RocrFill& args) {
  fill(args.starts[0], args.end - args.starts[0], &args.value, sizeof args.value);
}

template <class Args>
const Args& arguments(const hsa_kernel_dispatch_packet_t& dispatch) {
  return *static_cast<const Args*>(dispatch.kernarg_address);
}

// ROCr's kernels are bare machine code with no names, so their arguments have to tell them apart.
void run_rocr_blit(const hsa_kernel_dispatch_packet_t& dispatch) {
  // Where a fill has its count of work items, a copy has the upper half of an address.
  if (arguments<RocrFill>(dispatch).work_items == dispatch.grid_size_x)
    return run(arguments<RocrFill>(dispatch));
  // ROCr copies in four phases if both ends can reach a word boundary together, and else in two.
  auto [from, to] = arguments<RocrCopy<2>>(dispatch).starts[0];
  if (from % 4 == to % 4) return run(arguments<RocrCopy<4>>(dispatch));
  run(arguments<RocrCopy<2>>(dispatch));
}

}  // namespace

void copy(uint64_t to, uint64_t from, uint64_t bytes) {
  memmove(buffers().on_host(to), buffers().on_host(from), bytes);
}

void fill(uint64_t to, uint64_t bytes, const void* pattern, uint64_t pattern_bytes) {
  char* start = buffers().on_host(to);
  memcpy(start, pattern, std::min(pattern_bytes, bytes));
  for (uint64_t done = pattern_bytes; done < bytes; done *= 2)
    memcpy(start + done, start, std::min(done, bytes - done));
}

void run_if_blit(const hsa_kernel_dispatch_packet_t& dispatch) {
  auto name = kernel_names().find(dispatch.kernel_object);
  if (!name) run_rocr_blit(dispatch);
  if (name == "__amd_rocclr_copyBuffer.kd") run(arguments<HipCopy>(dispatch));
  if (name == "__amd_rocclr_fillBufferAligned.kd") run(arguments<HipFill>(dispatch));
}

}  // namespace kfd

// HIP asks ROCr for each kernel's address. This passes the call on unchanged, and notes the name.
EXPORT hsa_status_t hsa_executable_symbol_get_info(hsa_executable_symbol_t symbol,
                                                   hsa_executable_symbol_info_t attribute,
                                                   void* value) {
  static auto* get_info = reinterpret_cast<decltype(&hsa_executable_symbol_get_info)>(
      dlsym(dlopen("libhsa-runtime64.so.1", RTLD_LAZY | RTLD_NOLOAD), __func__));
  hsa_status_t status = get_info(symbol, attribute, value);
  if (status == HSA_STATUS_SUCCESS && attribute == HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT) {
    uint32_t length = 0;
    get_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_NAME_LENGTH, &length);
    std::string name(length, '\0');
    get_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_NAME, name.data());
    kfd::kernel_names().add(*static_cast<uint64_t*>(value), std::move(name));
  }
  return status;
}
