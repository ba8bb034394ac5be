// A stand-in for hipBLAS, which passes everything on to rocBLAS.
#include "rocblas.h"

extern "C" {

int hipblasCreate(BlasHandle** handle) { return rocblas_create_handle(handle); }
int hipblasDestroy(BlasHandle* handle) { return rocblas_destroy_handle(handle); }
int hipblasSetStream(BlasHandle* handle, void* stream) {
  return rocblas_set_stream(handle, stream);
}
}
