// A rocBLAS handle. hipBLAS hands out the same object, and MIOpen and MIGraphX each keep one.
#pragma once

struct BlasHandle {
  void* workspace = nullptr;
  void* stream = nullptr;
};

extern "C" {

int rocblas_create_handle(BlasHandle** handle);
int rocblas_destroy_handle(BlasHandle* handle);
int rocblas_set_stream(BlasHandle* handle, void* stream);
}
