// A stand-in for MIGraphX's GPU target, which allocates for itself (src/targets/gpu/hip.cpp).
#include "migraphx_gpu.h"

#include <stdexcept>

#include "launch.h"
#include "rocblas.h"

namespace {

// Since ROCm 7.0 it does not ask what is free. When the GPU refuses, it takes pinned host memory
// and says nothing. Both kinds go back through hipFree.
std::shared_ptr<void> allocate(size_t size) {
  void* pointer = nullptr;
  if (hipMalloc(&pointer, size) != 0) {
    if (hipHostMalloc(&pointer, size, 0) != 0)
      throw std::runtime_error("Gpu allocation failed: out of memory");
    ++driver().host_spills;
  }
  return {pointer, [](void* own) { hipFree(own); }};
}

std::shared_ptr<void> upload(std::string_view data) {
  auto buffer = allocate(data.size());
  if (hipMemcpy(buffer.get(), data.data(), data.size(), kHostToDevice) != 0)
    throw std::runtime_error("Copy to gpu failed");
  return buffer;
}

std::shared_ptr<void> create_blas_handle() {
  BlasHandle* handle = nullptr;
  rocblas_create_handle(&handle);
  return {handle, [](BlasHandle* own) { rocblas_destroy_handle(own); }};
}

void run(void* stream, Kernel kernels) {
  occupy_gpu();
  launch(stream, std::move(kernels));
}

}  // namespace

extern "C" const GpuTarget gpu_target = {allocate, upload, create_blas_handle, run};
