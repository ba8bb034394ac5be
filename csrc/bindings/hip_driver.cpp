#include "hip_driver.h"

#include <condition_variable>
#include <mutex>

#include "../hooks/current_call.h"
#include "background.h"
#include "bindings.h"
#include "own_python.h"

namespace ortrocm {
namespace {

// HIP does not survive a fork, and the child has none of its parent's GPU memory to give back.
const pid_t& driver_process() {
  static const pid_t pid = getpid();
  return pid;
}

}  // namespace

template <class Work>
int HipDriver::on_device(Work work) {
  if (getpid() != driver_process()) return hip_api::kNoDevice;
  const auto& functions = hip.functions();
  int previous = ordinal;
  functions.get_device(&previous);
  if (previous != ordinal)
    if (int status = functions.set_device(ordinal); status != hip_api::kSuccess) return status;
  // While another thread captures a graph, hipMalloc and hipFree fail and spoil that capture,
  // except in the relaxed mode (CHECK_STREAM_CAPTURE_SUPPORTED in CLR's hip_internal.hpp).
  int mode = hip_api::kCaptureModeRelaxed;
  if (functions.exchange_capture_mode) functions.exchange_capture_mode(&mode);
  int status = work();
  if (functions.exchange_capture_mode) functions.exchange_capture_mode(&mode);
  if (previous != ordinal) functions.set_device(previous);
  if (status != hip_api::kSuccess) hip.clear_error();
  return status;
}

int HipDriver::allocate(void** pointer, size_t size) {
  return on_device([&] { return hip.functions().malloc(pointer, size); });
}

void HipDriver::free(void* pointer) {
  on_device([&] { return hip.functions().free(pointer); });
}

bool HipDriver::synchronize() {
  return on_device(hip.functions().synchronize) == hip_api::kSuccess;
}

// HIP does not count graphics memory, and the kernel's counter is not always there.
memory::Free HipDriver::free_bytes() {
  Memory reported{};
  int status =
      on_device([&] { return hip.functions().mem_get_info(&reported.free, &reported.total); });
  bool hip_answers = status == hip_api::kSuccess && reported.possible();
  memory::Free free;
  try {
    Memory all{reported.total, reported.total};
    if (gauge_) free.counted = hip_answers ? gauge_->lowered(all).free : gauge_->read().free;
  } catch (const Failure&) {
  }
  free.likely = free.counted;
  if (hip_answers) free.likely = std::min(reported.free, free.counted.value_or(reported.free));
  return free;
}

// This thread may hold a kernel's or an arena's mutex, for which the holder of the GIL is waiting.
// So it never asks for the GIL itself, and waits only so long for the thread that does.
bool HipDriver::evict(uint64_t bytes) {
  constexpr std::chrono::seconds kPatience(5);
  if (!Py_IsInitialized() || PyGILState_Check()) return false;
  struct Outcome {
    std::mutex mutex;
    std::condition_variable known;
    std::optional<bool> evicted;
  };
  auto outcome = std::make_shared<Outcome>();
  auto job = [this, bytes, outcome] {
    hooks::Scoped for_caller(works_for_another_thread, true);
    CollectorPause no_finalizers;
    bool evicted = evictor && evictor(bytes);
    std::lock_guard lock(outcome->mutex);
    outcome->evicted = evicted;
    outcome->known.notify_all();
  };
  if (!background::post(hip, background::Clock::now(), job)) return false;
  std::unique_lock lock(outcome->mutex);
  outcome->known.wait_for(lock, kPatience, [&] { return outcome->evicted.has_value(); });
  return outcome->evicted.value_or(false);
}

// hipFree waits for every stream's host callbacks, which may want the GIL. But a library that has
// called in may hold a lock for which the next holder of the GIL would wait.
void HipDriver::blocking(const std::function<void()>& work) {
  if (hooks::inside_library || !Py_IsInitialized() || !PyGILState_Check()) return work();
  // No destructor takes the GIL back: at exit Python ends a daemon thread there, by unwinding.
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception&) {
    PyEval_RestoreThread(state);
    throw;
  }
  PyEval_RestoreThread(state);
}

}  // namespace ortrocm
