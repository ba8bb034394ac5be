// The stand-in driver's state, shared by all processes on the host. driver.py mirrors it.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>

using Number = std::atomic<int64_t>;

struct Gpu {
  char address[128], uuid[128], name[128], arch[128], counter[128];
  Number gpu_id, render_minor, total, integrated;
  // Set by tests.
  Number other_compute, graphics;
  Number rejected;  // HIP fails to create this device
  Number gemm_us;   // how long each GEMM keeps the GPU busy
  // Seen by the driver.
  Number held, peak, allocations, selections, gemms;
  // Known to the stand-in HIP alone. `held` less the first two is what programs have allocated.
  Number hip_own, hip_cached, allocated_peak, frees;
};

struct Process {
  Number pid, held[8], hip_own[8], hip_cached[8];
};

struct Driver {
  // Faults.
  Number mem_info_error;  // hipMemGetInfo returns this code
  Number mem_info_free;   // unless -1, it reports this as free
  Number mem_info_delay_ms;
  Number failing_allocation;  // hipMalloc number N from now fails...
  Number failures_in_a_row;   // ...and this many in all
  Number blas_error, stream_error;
  Number bare_allocations;  // hipMalloc is malloc alone, to time what sits above it
  Number skip_arithmetic;
  Number late_streams;           // queued work is done only when something waits for it
  Number search_error;           // MIOpen's algorithm searches return this status
  Number convolution_workspace;  // bytes that MIOpen's faster algorithm wants
  Number handle_workspace;       // bytes that each rocBLAS handle takes: see rocblas.h
  Number gpu_hang;               // a GEMM or a MIGraphX run hangs the GPU, and ROCr aborts
  Number dxg_is_opt_in;          // as before ROCm 7.13, WSL 2 needs HSA_ENABLE_DXG_DETECTION=1
  // MIGraphX's faults. A name in `faulty_operator` confines the first four to that operator.
  Number compile_error;    // it fails to compile, and gives a reason on stderr
  Number compiler_crash;   // it raises this signal while it compiles
  Number run_error;        // a run fails, and gives a reason on stderr
  Number wrong_answers;    // results are off by this many percent: see migraphx_faults.h
  Number compiler_prints;  // it prints to stdout while it compiles
  Number nan_answers;      // the results that `wrong_answers` would spoil are NaN
  Number load_error;       // it cannot load a program that it has saved
  Number old_heading;      // it prints a reason as older releases do
  char faulty_operator[64];
  // Seen by the driver.
  Number compiles, loads;  // of MIGraphX programs, whether or not they then fit
  Number starts, bytes_to_device, bytes_to_host, host_spills, bad_frees;
  Number calls_after_fork, calls_at_exit, calls_by_copy[2];
  Number gpu_count;
  Gpu gpus[8];
  Process processes[128];
};

static Driver& driver() {
  static Driver* state = [] {
    int file = open("/dev/simulator", O_RDWR | O_CLOEXEC);
    void* memory = mmap(nullptr, sizeof(Driver), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    return static_cast<Driver*>(memory);
  }();
  return *state;
}

// Sleeps for a delay of the test's, in units of so many microseconds. The test can cut it short, so
// it can hold a call for as long as it likes, however busy the machine is.
[[maybe_unused]] static void sleep_for(const Number& delay, int64_t unit) {
  using namespace std::chrono;
  for (auto start = steady_clock::now();;) {
    int64_t left = delay * unit - duration_cast<microseconds>(steady_clock::now() - start).count();
    if (left <= 0) return;
    usleep(std::min<int64_t>(left, 5000));
  }
}

// A program that a compiling process hands over in memory is not a load from the disk.
[[maybe_unused]] static void count_load(const char* path) {
  char target[16] = "";
  bool in_memory = readlink(path, target, sizeof target - 1) > 0 && !strncmp(target, "/memfd:", 7);
  driver().loads += !in_memory;
}
