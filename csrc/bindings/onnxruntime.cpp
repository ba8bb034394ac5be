// What ONNX Runtime's C API can do and its Python module cannot: take an allocator of ours, and
// copy a SessionOptions. ort/c_api.py checks the premises of this file before it uses it.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>

#include "../hooks/current_call.h"
#include "../hooks/placement.h"
#include "../memory/gpu.h"
#include "../memory/ort_api.h"
#include "background.h"
#include "bindings.h"
#include "hip_driver.h"

namespace ortrocm {
namespace {

const ort_api::SessionOptions* last_seen_options = nullptr;

// In pybind11 2 and 3 alike, an instance starts with the pointer to its C++ object.
template <class T>
T*& wrapped_by(py::handle instance) {
  return *reinterpret_cast<T**>(instance.ptr() + 1);
}

// The pool, as an OrtAllocator. Never destroyed: an OrtValue calls it whenever Python drops it.
class PoolAllocator : ort_api::Allocator {
 public:
  PoolAllocator(memory::Gpu& gpu, int ordinal, bool has_vendors) : gpu_(gpu) {
    using namespace ort_api;
    allocate = [](Allocator* self, size_t size) { return of(self).take(size, false); };
    reserve = [](Allocator* self, size_t size) { return of(self).take(size, true); };
    free = [](Allocator* self, void* pointer) { of(self).give(pointer); };
    info = [](const Allocator* self) -> const MemoryInfo* {
      return static_cast<const PoolAllocator*>(self)->info_;
    };
    check(has_vendors
              ? call(kCreateMemoryInfoV2, "Hip", kGpu, kAmd, ordinal, kDefaultMemory, size_t{0},
                     kDeviceAllocator, &info_)
              : call(kCreateMemoryInfo, "Hip", kDeviceAllocator, ordinal, kDefaultMemory, &info_));
  }

  // The allocator is registered only while the session initialises, so no other session finds it,
  // unless it is to `stay`. With `weights_on_host`, what the session takes meanwhile is host
  // memory. `session` is the native one, on releases whose Python module has a private environment.
  void initialize(py::handle function, const py::tuple& arguments, py::handle session, bool stay,
                  bool weights_on_host) {
    using namespace ort_api;
    std::unique_ptr<Env, void (*)(Env*)> shared(nullptr, [](Env* env) { call(kReleaseEnv, env); });
    Env* env = nullptr;
    if (session.is_none()) {
      check(call(kCreateEnv, kWarning, "", &env));
      shared.reset(env);
    } else {
      // A PyInferenceSession is a vtable and then a pointer to the Environment, and an OrtEnv is
      // just such a pointer (onnxruntime_pybind_state_common.h and ort_env.h, 1.17 to 1.22).
      env = reinterpret_cast<Env*>(wrapped_by<void*>(session) + 1);
    }
    if (initializing_ == 0) check(call(kRegisterAllocator, env, static_cast<Allocator*>(this)));
    ++initializing_;
    if (weights_on_host) gpu_.sweep();
    hooks::Scoped on_host(takes_host_memory_, weights_on_host);
    auto result =
        py::reinterpret_steal<py::object>(PyObject_Call(function.ptr(), arguments.ptr(), nullptr));
    if (--initializing_ == 0 && !stay)
      if (Status* status = call(kUnregisterAllocator, env, info_)) call(kReleaseStatus, status);
    if (!result) throw py::error_already_set();
  }

 private:
  static PoolAllocator& of(Allocator* self) { return *static_cast<PoolAllocator*>(self); }

  void* take(size_t size, bool scratch) {
    if (!size) return nullptr;
    if (takes_host_memory_) {
      const Hip& hip = static_cast<HipDriver&>(gpu_.driver()).hip;
      void* pointer = nullptr;
      if (hip.functions().host_malloc(&pointer, size, 0) == hip_api::kSuccess)
        return gpu_.adopt(hooks::current_call, pointer);
      hip.clear_error();
    }
    return gpu_.allocate(hooks::current_call, size, scratch);
  }

  // hipFree waits for the GPU, so it has no place in a destructor that may run anywhere. The main
  // thread does it between two statements. It may be asleep for good, so others do not count on it.
  void give(void* pointer) {
    if (!pointer || !gpu_.free(hooks::current_call, pointer)) return;
    if (!Py_IsInitialized() || sweep_is_due_.exchange(true)) return;
    auto sweep = [](void* data) {
      auto* self = static_cast<PoolAllocator*>(data);
      self->sweep_is_due_ = false;
      self->gpu_.sweep();
      return 0;
    };
    const Hip& hip = static_cast<HipDriver&>(gpu_.driver()).hip;
    bool posted = syscall(SYS_gettid) == getpid()
                      ? Py_AddPendingCall(sweep, this) == 0
                      : background::post(hip, background::Clock::now(), [=] { sweep(this); });
    if (!posted) sweep_is_due_ = false;
  }

  static inline thread_local bool takes_host_memory_ = false;
  memory::Gpu& gpu_;
  ort_api::MemoryInfo* info_ = nullptr;
  int initializing_ = 0;  // the GIL guards it
  std::atomic<bool> sweep_is_due_{false};
};

}  // namespace

void bind_onnxruntime(py::module_& module) {
  using ort_api::SessionOptions;
  py::class_<PoolAllocator, std::unique_ptr<PoolAllocator, py::nodelete>>(module, "PoolAllocator")
      .def(py::init<memory::Gpu&, int, bool>())
      .def("initialize", &PoolAllocator::initialize);

  module.def("was_given_options", [](py::handle options) {
    return ort_api::table && wrapped_by<SessionOptions>(options) == last_seen_options;
  });
  module.def("has_config_entry", [](py::handle options, const char* key) {
    int found = 0;
    ort_api::check(
        call(ort_api::kHasSessionConfigEntry, wrapped_by<SessionOptions>(options), key, &found));
    return found != 0;
  });
  module.def("config_keys", [](py::handle options) {
    ort_api::KeyValuePairs* entries = nullptr;
    ort_api::check(
        call(ort_api::kGetSessionConfigEntries, wrapped_by<SessionOptions>(options), &entries));
    const char *const *keys = nullptr, *const *values = nullptr;
    size_t count = 0;
    call(ort_api::kGetKeyValuePairs, entries, &keys, &values, &count);
    std::vector<std::string> copies(keys, keys + count);
    call(ort_api::kReleaseKeyValuePairs, entries);
    return copies;
  });
  module.def("prepare_to_copy_options", hooks::prepare_placement, WithoutGil());
  // The Python module's object begins with the C API's, and has members of its own after it
  // (PySessionOptions; a mutex in 1.32). So the clone is made in place of that beginning in
  // `blank`, whose one string of 32 bytes is lost. False if the clone went elsewhere.
  module.def("copy_options", [](py::handle blank, py::handle original) {
    SessionOptions *place = wrapped_by<SessionOptions>(blank), *copy = nullptr;
    hooks::Placement placement(place);
    ort_api::check(
        call(ort_api::kCloneSessionOptions, wrapped_by<SessionOptions>(original), &copy));
    if (copy != place) call(ort_api::kReleaseSessionOptions, copy);
    return copy == place;
  });
}

}  // namespace ortrocm

// The Python module exports no OrtGetApiBase, but hands it to a library of custom operators.
extern "C" __attribute__((visibility("default"))) ortrocm::ort_api::Status* RegisterCustomOps(
    const ortrocm::ort_api::SessionOptions* options, const ortrocm::ort_api::Base* base) {
  constexpr uint32_t kOldestApi = 17;
  ortrocm::ort_api::table = base->get_api(kOldestApi);
  ortrocm::last_seen_options = options;
  return nullptr;
}
