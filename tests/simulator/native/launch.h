// How a stand-in library runs a kernel: on the host, in the order of a HIP stream.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "hip_api.h"
#include "state.h"

using Kernel = std::function<void()>;

static std::string pci_address(int ordinal) {
  char text[16] = "";
  hipDeviceGetPCIBusId(text, sizeof text, ordinal);
  return text;
}

// The calling thread's GPU, by its place in the driver's state. Partitions that share a PCI address
// are told apart by their order.
static int current_node() {
  int ordinal = 0, namesakes = 0;
  hipGetDevice(&ordinal);
  std::string address = pci_address(ordinal);
  for (int earlier = 0; earlier < ordinal; ++earlier) namesakes += pci_address(earlier) == address;
  for (int node = 0; node < driver().gpu_count; ++node)
    if (driver().gpus[node].address == address && namesakes-- == 0) return node;
  abort();
}

static void launch(void* stream, Kernel kernel) {
  if (driver().skip_arithmetic) return;
  if (!driver().late_streams) {
    hipStreamSynchronize(stream);
    return kernel();
  }
  auto run = [](void* queued) { (*std::unique_ptr<Kernel>(static_cast<Kernel*>(queued)))(); };
  hipLaunchHostFunc(stream, run, new Kernel(std::move(kernel)));
}

// Counts a GEMM or a MIGraphX run, and occupies the GPU for as long as the test says one takes.
[[maybe_unused]] static void occupy_gpu() {
  static std::mutex busy[8];
  int node = current_node();
  Gpu& gpu = driver().gpus[node];
  ++gpu.gemms;
  if (driver().gpu_hang) {  // as in ROCr's Runtime::HwExceptionHandler
    fprintf(stderr, "HW Exception by GPU node-%d (Agent handle: %p) reason :GPU Hang\n", node + 1,
            static_cast<void*>(&gpu));
    abort();
  }
  if (!gpu.gemm_us) return;
  std::lock_guard<std::mutex> lock(busy[node]);
  sleep_for(gpu.gemm_us, 1);
}
