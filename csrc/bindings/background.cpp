#include "background.h"

#include <unistd.h>

#include <condition_variable>
#include <map>
#include <mutex>
#include <system_error>
#include <thread>

#include "bindings.h"
#include "own_python.h"

namespace ortrocm::background {
namespace {

struct Queue {
  const pid_t process = getpid();  // a forked child has no such thread, and may have its lock held
  std::mutex mutex;                // never held while waiting for the GIL
  std::condition_variable changed;
  std::multimap<Clock::time_point, std::function<void()>> jobs;
  bool served = false, stopped = false;
};

// Never destroyed, since its jobs hold Python objects.
Queue& queue() {
  static Queue& queue = *new Queue;
  return queue;
}

void serve(Queue& queue) {
  std::unique_lock lock(queue.mutex);
  while (!queue.stopped && !queue.jobs.empty()) {
    if (auto due = queue.jobs.begin()->first; Clock::now() < due) {
      queue.changed.wait_until(lock, due);
      continue;
    }
    auto job = queue.jobs.extract(queue.jobs.begin());
    lock.unlock();
    {
      py::gil_scoped_acquire gil;
      try {
        job.mapped()();
      } catch (py::error_already_set& error) {
        error.discard_as_unraisable("ortrocm's background thread");
      }
      job = {};
    }
    lock.lock();
  }
  queue.served = false;
  queue.changed.notify_all();
}

// Python ends a thread that asks for the GIL while it shuts down, in the midst of whatever it does.
void stop() {
  Queue& jobs = queue();
  if (jobs.process != getpid()) return;
  std::unique_lock lock(jobs.mutex);
  jobs.stopped = true;
  jobs.changed.notify_all();
  jobs.changed.wait(lock, [&] { return !jobs.served; });
}

}  // namespace

bool post(const Hip& hip, Clock::time_point due, std::function<void()> job) {
  Queue& jobs = queue();
  if (jobs.process != getpid()) return false;
  std::lock_guard lock(jobs.mutex);
  if (jobs.stopped) return false;
  try {
    if (!jobs.served) std::thread(serve, std::ref(jobs)).detach();
  } catch (const std::system_error&) {  // the process may have no more threads
    return false;
  }
  jobs.served = true;
  auto entry = jobs.jobs.emplace(due, [&hip, job = std::move(job)] {
    // The program does not know of this thread, so its hipFree must not spoil a graph capture.
    int mode = hip_api::kCaptureModeRelaxed;
    if (auto* exchange = hip.functions().exchange_capture_mode) exchange(&mode);
    job();
  });
  if (entry == jobs.jobs.begin()) jobs.changed.notify_all();
  return true;
}

}  // namespace ortrocm::background

namespace ortrocm {

void bind_background(py::module_& module) {
  using background::Clock;
  module.def("call_later", [](const Hip& hip, double seconds, py::function function) {
    auto delay =
        std::chrono::duration_cast<Clock::duration>(std::chrono::duration<double>(seconds));
    return background::post(hip, Clock::now() + delay, [function] {
      // A finalizer may want a lock of a caller who is waiting for the model that this job frees.
      CollectorPause no_finalizers;
      function();
    });
  });
  module.def("stop_background", background::stop, WithoutGil());
}

}  // namespace ortrocm
