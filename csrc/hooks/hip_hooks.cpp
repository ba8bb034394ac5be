#include "hip_hooks.h"

#include <atomic>
#include <unordered_set>

#include "../memory/gpu.h"
#include "../memory/library_memory.h"
#include "current_call.h"
#include "loaded_library.h"
#include "mapped_file.h"
#include "search_hooks.h"
#include "shared_weights.h"

namespace ortrocm::hooks {
namespace {

using hip_api::kOutOfMemory, hip_api::kSuccess;
using memory::Call, memory::Lock;

struct Installation {
  Setup setup;
  Hip hip;

  const Library* library_named(std::string_view file_name) const {
    for (const auto& library : setup.libraries)
      if (file_name.rfind(library.prefix, 0) == 0) return &library;
    return nullptr;
  }
};

// Set once, before any hook can be called, and never destroyed.
std::atomic<const Installation*> installation{nullptr};

const Hip::Functions& real() { return installation.load()->hip.functions(); }

// Host memory that a fragile library got in place of a refusal. memory::mutex guards it.
auto& substitutes = *new std::unordered_set<void*>;
constexpr size_t kLargestSubstitute = size_t{1} << 30;

// The library goes on unharmed, but its model has failed, and will be dropped with this memory.
int substitute_host_memory(Lock& lock, Call& call, void** pointer, size_t size) {
  call.fail(*call.refusal);
  if (!call.model->failure) call.model->failure = call.refusal;
  if (size > kLargestSubstitute) return kOutOfMemory;
  int status = lock.released([&] { return real().host_malloc(pointer, size, 0); });
  if (status == kSuccess) substitutes.insert(*pointer);
  return status;
}

int allocate(LibraryKind kind, void** pointer, size_t size) {
  Call* call = current_call;
  if (!call || !pointer || size == 0) return real().malloc(pointer, size);
  Scoped scope(inside_library, true);
  *pointer = nullptr;
  Lock lock;
  UploadWatch* watch = kind == LibraryKind::kCompiler ? UploadWatch::current : nullptr;
  if (watch && (*pointer = watch->lend(lock, size))) {
    memory::library_memory.take_out_of_tally(*pointer);
    return kSuccess;
  }
  auto from_driver = [&] {
    int status = real().malloc(pointer, size);
    // From ROCm 7 the error would stay, and fail the next kernel of a library that has recovered.
    if (status == kOutOfMemory) real().get_last_error();
    return status;
  };
  // The provider's arena outlasts any program.
  memory::Tally program = kind == LibraryKind::kProvider ? nullptr : call->program;
  int status = memory::library_memory.allocate(lock, *call, pointer, size, from_driver, program);
  if (watch && status == kSuccess) watch->note_allocation(lock, *pointer, size);
  if (program && status == kOutOfMemory) call->program_needs = *program + size;
  if (status != kOutOfMemory || kind != LibraryKind::kFragile) return status;
  return substitute_host_memory(lock, *call, pointer, size);
}

int hooked_free(void* pointer) {
  Lock lock;
  if (release_weight(lock, pointer)) return kSuccess;
  if (substitutes.erase(pointer)) return lock.released([&] { return real().host_free(pointer); });
  return memory::library_memory.free(lock, pointer, [&] { return real().free(pointer); });
}

// When hipMalloc refuses them, MIGraphX and MIOpen silently take as much host memory instead, and
// compute over PCIe (MIGraphX's targets/gpu/hip.cpp; MIOpen's handlehip.cpp).
int hooked_host_malloc(void** pointer, size_t size, unsigned flags) {
  if (Call* call = current_call) {
    Lock lock;
    if (call->refusal && call->refusal->requested == size) return kOutOfMemory;
  }
  return real().host_malloc(pointer, size, flags);
}

std::optional<Memory> kernel_figure() {
  int ordinal = -1;
  const auto& gauges = installation.load()->setup.gauges;
  if (real().get_device(&ordinal) != kSuccess) return std::nullopt;
  if (size_t(ordinal) >= gauges.size() || !gauges[ordinal]) return std::nullopt;
  try {
    return gauges[ordinal]->read();
  } catch (const Failure&) {
    return std::nullopt;
  }
}

int report_memory(LibraryKind kind, size_t* free, size_t* total) {
  Memory memory{};
  int status = real().mem_get_info(&memory.free, &memory.total);
  if (status != kSuccess || !memory.possible()) {
    if (auto repaired = kernel_figure()) {
      if (status != kSuccess) real().get_last_error();
      memory = *repaired;
    } else if (status != kSuccess) {
      return status;
    }
  }
  if (Call* call = current_call)
    memory.free = kind == LibraryKind::kCompiler
                      ? memory.total
                      : std::min(memory.total, call->model->gpu.room(call->account()));
  if (free) *free = memory.free;
  if (total) *total = memory.total;
  return kSuccess;
}

// The arena asks again for less only if its error's text has "hipMalloc" in it, and the MIGraphX
// provider's has not (bfc_arena.cc, 1.27). Its doubling regions would then break jobs that fit.
const char* hooked_error_string(int status) {
  if (status == kOutOfMemory && current_call) return "out of memory in hipMalloc";
  return real().get_error_string(status);
}

// An IOBinding does not show where it has copied an input to, and a reload must carry that over.
bool note_upload(void* to, size_t size) {
  Call* call = current_call;
  if (!call || call->kind != Call::kCopy) return false;
  call->upload = {to, size};
  return true;
}

int hooked_memcpy(void* to, const void* from, size_t size, int kind) {
  note_upload(to, size);
  return real().memcpy(to, from, size, kind);
}

int hooked_memcpy_with_stream(void* to, const void* from, size_t size, int kind, void* stream) {
  note_upload(to, size);
  return real().memcpy_with_stream(to, from, size, kind, stream);
}

// ONNX Runtime does not wait for a bind's copy (CopyOneInputAcrossDevices in utils.cc). From pinned
// memory it could then still be under way when the pool hands its target to another stream.
int hooked_memcpy_async(void* to, const void* from, size_t size, int kind, void* stream) {
  int status = real().memcpy_async(to, from, size, kind, stream);
  bool must_wait = note_upload(to, size) && current_call->model->pooled;
  return must_wait && status == kSuccess ? real().synchronize_stream(stream) : status;
}

template <LibraryKind kind>
int hooked_malloc(void** pointer, size_t size) {
  return allocate(kind, pointer, size);
}

template <LibraryKind kind>
int hooked_mem_get_info(size_t* free, size_t* total) {
  return report_memory(kind, free, total);
}

// Whatever is loaded later binds to these two, PyTorch too. They go by who is calling.
const Library* caller(const void* return_address) {
  return current_call ? installation.load()->library_named(mapped_file_name(return_address))
                      : nullptr;
}

int exported_malloc(void** pointer, size_t size) {
  const Library* library = caller(__builtin_return_address(0));
  return library ? allocate(library->kind, pointer, size) : real().malloc(pointer, size);
}

int exported_mem_get_info(size_t* free, size_t* total) {
  const Library* library = caller(__builtin_return_address(0));
  return library ? report_memory(library->kind, free, total) : real().mem_get_info(free, total);
}

template <class Function>
void* address(Function* function) {
  return reinterpret_cast<void*>(function);
}

// Returns whether the library's hipMalloc calls, if it makes any, now come here.
template <LibraryKind kind>
bool hook(const LoadedLibrary& library) {
  for (void* from : {address(real().malloc), address(exported_malloc)})
    library.redirect("hipMalloc", from, address(hooked_malloc<kind>));
  for (void* from : {address(real().mem_get_info), address(exported_mem_get_info)})
    library.redirect("hipMemGetInfo", from, address(hooked_mem_get_info<kind>));
  library.redirect("hipFree", address(real().free), address(hooked_free));
  library.redirect("hipHostMalloc", address(real().host_malloc), address(hooked_host_malloc));
  if (kind == LibraryKind::kProvider) {
    hook_algorithm_searches(library);
    library.redirect("hipMemcpy", address(real().memcpy), address(hooked_memcpy));
    library.redirect("hipMemcpyAsync", address(real().memcpy_async), address(hooked_memcpy_async));
    library.redirect("hipMemcpyWithStream", address(real().memcpy_with_stream),
                     address(hooked_memcpy_with_stream));
    library.redirect("hipGetErrorString", address(real().get_error_string),
                     address(hooked_error_string));
  }
  void* target = library.target_of("hipMalloc");
  return !target || target == address(hooked_malloc<kind>);
}

}  // namespace

bool could_allocate(size_t size) {
  void* pointer = nullptr;
  return allocate(LibraryKind::kCompiler, &pointer, size) == kSuccess &&
         hooked_free(pointer) == kSuccess;
}

std::vector<std::string> install(const Hip& hip, Setup setup) {
  if (!installation) {
    installation = new Installation{std::move(setup), hip};
    LoadedLibrary::reexport("hipMalloc", address(real().malloc), address(exported_malloc));
    LoadedLibrary::reexport("hipFree", address(real().free), address(hooked_free));
    LoadedLibrary::reexport("hipHostMalloc", address(real().host_malloc),
                            address(hooked_host_malloc));
    LoadedLibrary::reexport("hipMemGetInfo", address(real().mem_get_info),
                            address(exported_mem_get_info));
  }
  const Installation& installed = *installation;
  std::vector<std::string> bypassing;
  for (const auto& loaded : LoadedLibrary::all()) {
    if (const Library* library = installed.library_named(loaded.file_name())) {
      auto* hook_it = library->kind == LibraryKind::kProvider   ? hook<LibraryKind::kProvider>
                      : library->kind == LibraryKind::kCompiler ? hook<LibraryKind::kCompiler>
                                                                : hook<LibraryKind::kFragile>;
      if (!hook_it(loaded)) bypassing.push_back(loaded.path());
    } else if (loaded.file_name().rfind(installed.setup.thread_starter, 0) == 0) {
      loaded.redirect("pthread_create", loaded.target_of("pthread_create"),
                      address(create_worker_thread));
    }
  }
  return bypassing;
}

}  // namespace ortrocm::hooks
