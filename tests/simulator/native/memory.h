// The kernel's side of the stand-in HIP: who holds what, across processes, and the sysfs counters.
#pragma once

#include <signal.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <string>

#include "state.h"

// Held by one thread of one process at a time.
class HostLock {
 public:
  HostLock() : thread_lock_(mutex()) { flock(file(), LOCK_EX); }
  ~HostLock() { flock(file(), LOCK_UN); }

  // Enough by itself for what only this process can see.
  static std::mutex& mutex() {
    static std::mutex instance;
    return instance;
  }

 private:
  static int file() {
    static int instance = open("/dev/simulator", O_RDONLY | O_CLOEXEC);
    return instance;
  }
  std::lock_guard<std::mutex> thread_lock_;
};

// One write of a fixed width, so that a reader never sees an empty file.
static void write_counter(const std::string& path, int64_t value, int flags = 0) {
  int file = open(path.c_str(), O_WRONLY | flags, 0644);
  if (file < 0) return;
  char text[32];
  if (write(file, text, snprintf(text, sizeof text, "%020ld\n", value)) < 0) perror("counter");
  close(file);
}

static int64_t used_on_card_of(const Gpu& gpu) {
  int64_t used = 0;
  for (Gpu& other : driver().gpus)
    if (!strcmp(other.counter, gpu.counter))
      used += other.held + other.other_compute + other.graphics;
  return used;
}

static void add_usage(Process& process, int node, int64_t bytes) {
  Gpu& gpu = driver().gpus[node];
  process.held[node] += bytes;
  gpu.peak = std::max<int64_t>(gpu.peak, gpu.held += bytes);
  // Driver.occupy writes the same counter without the lock, so each side checks what it wrote.
  for (int64_t written = -1, used; (used = used_on_card_of(gpu)) != written; written = used)
    write_counter(gpu.counter, used);
  std::string folder = "/sys/class/kfd/kfd/proc/" + std::to_string(process.pid);
  mkdir(folder.c_str(), 0755);
  write_counter(folder + "/vram_" + std::to_string(gpu.gpu_id), process.held[node], O_CREAT);
}

// Takes memory for HIP itself.
inline void add_own(Process& process, int node, int64_t bytes) {
  process.hip_own[node] += bytes;
  driver().gpus[node].hip_own += bytes;
  add_usage(process, node, bytes);
}

// Marks memory that is already held as being in HIP's cache.
inline void add_cached(Process& process, int node, int64_t bytes) {
  process.hip_cached[node] += bytes;
  driver().gpus[node].hip_cached += bytes;
}

inline void note_allocated_peak(Gpu& gpu) {
  int64_t allocated = gpu.held - gpu.hip_own - gpu.hip_cached;
  gpu.allocated_peak = std::max<int64_t>(gpu.allocated_peak, allocated);
}

static void release_dead_processes() {
  for (Process& process : driver().processes) {
    if (!process.pid || kill(process.pid, 0) == 0 || errno != ESRCH) continue;
    for (int node = 0; node < 8; ++node) {
      if (!process.held[node]) continue;
      add_cached(process, node, -process.hip_cached[node]);
      add_own(process, node, -process.hip_own[node]);
      add_usage(process, node, -process.held[node]);
    }
    process.pid = 0;
  }
}

static Process& register_process() {
  HostLock lock;
  release_dead_processes();
  auto& all = driver().processes;
  Process& slot = *std::find_if(all, std::end(all), [](Process& p) { return !p.pid; });
  slot.pid = getpid();
  return slot;
}

// As in KFD, graphics memory is not subtracted.
static int64_t available(const Gpu& gpu) { return gpu.total - gpu.held - gpu.other_compute; }
