#include "hooks.h"

#include "../loaded_library.h"
#include "scope.h"

namespace ortrocm::guard {
namespace {

struct Installation {
  Setup setup;
  hip_api::Malloc* malloc;
  hip_api::Free* free;
  hip_api::MemGetInfo* mem_get_info;
  hip_api::GetDevice* get_device;
  hip_api::GetLastError* clear_error;
  hip_api::GetErrorName* error_string;
};

// Set once, before any import table points here, and never destroyed.
std::atomic<const Installation*> installation{nullptr};
uint64_t refreshed_at = 0;

int guarded_malloc(void** pointer, size_t size) noexcept {
  const Installation& hip = *installation;
  const auto* account = current_account();
  if (!account || !pointer || size == 0) return hip.malloc(pointer, size);

  int status = hip_api::kOutOfMemory;
  *pointer = nullptr;
  if (book(**account, size)) {
    status = hip.malloc(pointer, size);
    if (status == hip_api::kSuccess) {
      record(*pointer, {*account, size});
    } else {
      cancel(**account, size);
      hip.clear_error();  // the arena goes on to ask for less, and its next kernel would fail
    }
  }
  (*account)->starved = status == hip_api::kOutOfMemory;
  if (status == hip_api::kOutOfMemory) (*account)->refused = size;
  return status;
}

int guarded_free(void* pointer) noexcept {
  // Struck first, because another thread may get the same address as soon as it is free.
  auto allocation = strike(pointer);
  int status = installation.load()->free(pointer);
  if (allocation && status == hip_api::kSuccess) cancel(*allocation->account, allocation->size);
  if (allocation && status != hip_api::kSuccess) record(pointer, *allocation);
  return status;
}

std::optional<Memory> kernel_figure(const Installation& hip) {
  int ordinal = -1;
  const auto& gauges = hip.setup.gauges;
  if (hip.get_device(&ordinal) != hip_api::kSuccess) return std::nullopt;
  if (size_t(ordinal) >= gauges.size() || !gauges[ordinal]) return std::nullopt;
  try {
    return gauges[ordinal]->read();
  } catch (const Failure&) {
    return std::nullopt;
  }
}

int guarded_mem_get_info(size_t* free, size_t* total) noexcept {
  const Installation& hip = *installation;
  Memory memory{};
  int status = hip.mem_get_info(&memory.free, &memory.total);
  if (status != hip_api::kSuccess || !memory.possible()) {
    if (auto repaired = kernel_figure(hip)) {
      if (status != hip_api::kSuccess) hip.clear_error();
      memory = *repaired;
    } else if (status != hip_api::kSuccess) {
      return status;
    }
  }
  // MIGraphX and MIOpen take host memory if hipMalloc refuses what this call said was free.
  if (const auto* account = current_account()) {
    memory.free = std::min(memory.free, (*account)->room());
    (*account)->starved = true;
  }
  if (free) *free = memory.free;
  if (total) *total = memory.total;
  return hip_api::kSuccess;
}

// The arena asks again for less only if its error's text has "hipMalloc" in it, and the MIGraphX
// provider's has not. Its doubling regions would then break jobs that fit.
const char* guarded_error_string(int status) noexcept {
  if (status == hip_api::kOutOfMemory && current_account()) return "out of memory in hipMalloc";
  return installation.load()->error_string(status);
}

template <class Function>
void* address(Function* function) {
  return reinterpret_cast<void*>(function);
}

bool named(const LoadedLibrary& library, const std::string& prefix) {
  return library.file_name().substr(0, prefix.size()) == prefix;
}

bool chosen(const LoadedLibrary& library) {
  const auto& prefixes = installation.load()->setup.allocators;
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](const auto& prefix) { return named(library, prefix); });
}

}  // namespace

void install(const Hip& hip, Setup setup) {
  if (installation) return;
  const SharedLibrary& library = hip.library();
  installation = new Installation{std::move(setup),
                                  library.required<hip_api::Malloc>("hipMalloc"),
                                  library.required<hip_api::Free>("hipFree"),
                                  library.required<hip_api::MemGetInfo>("hipMemGetInfo"),
                                  library.required<hip_api::GetDevice>("hipGetDevice"),
                                  library.required<hip_api::GetLastError>("hipGetLastError"),
                                  library.required<hip_api::GetErrorName>("hipGetErrorString")};
  refresh();
}

void refresh() {
  uint64_t generation = LoadedLibrary::generation();
  if (!installation || generation == refreshed_at) return;
  refreshed_at = generation;
  const Installation& hip = *installation;
  for (const auto& library : LoadedLibrary::all()) {
    if (chosen(library)) {
      library.redirect("hipFree", address(hip.free), address(guarded_free));
      library.redirect("hipMalloc", address(hip.malloc), address(guarded_malloc));
      library.redirect("hipMemGetInfo", address(hip.mem_get_info), address(guarded_mem_get_info));
      library.redirect("hipGetErrorString", address(hip.error_string),
                       address(guarded_error_string));
    } else if (named(library, hip.setup.thread_starter)) {
      library.redirect("pthread_create", library.target_of("pthread_create"),
                       address(create_session_thread));
    }
  }
}

std::vector<std::string> unguarded() {
  refresh();
  std::vector<std::string> paths;
  for (const auto& library : LoadedLibrary::all()) {
    void* target = installation && chosen(library) ? library.target_of("hipMalloc") : nullptr;
    if (target && target != address(guarded_malloc)) paths.push_back(library.path());
  }
  return paths;
}

}  // namespace ortrocm::guard
