// A stand-in for rocBLAS that multiplies float matrices on the host.
#include "rocblas.h"

#include <cstdio>

#include "arithmetic.h"
#include "launch.h"

extern "C" {

// rocBLAS 7.2 makes a hipBLASLt handle too, and hipblasLtCreate calls exit(1) when it is refused.
int rocblas_create_handle(BlasHandle** handle) {
  *handle = new BlasHandle;
  size_t size = driver().handle_workspace;
  if (size && hipMalloc(&(*handle)->workspace, size) != 0) {
    fprintf(stderr, "rocBLAS stand-in: a handle's workspace of %zu bytes was refused\n", size);
    exit(1);
  }
  return 0;
}

int rocblas_destroy_handle(BlasHandle* handle) {
  if (handle->workspace) hipFree(handle->workspace);
  delete handle;
  return 0;
}

int rocblas_set_stream(BlasHandle* handle, void* stream) { return handle->stream = stream, 0; }
int rocblas_get_stream(BlasHandle* handle, void** stream) { return *stream = handle->stream, 0; }

int rocblas_gemm_strided_batched_ex(BlasHandle* handle, int a_form, int b_form, int m, int n, int k,
                                    const float* alpha, const float* a, int type, int lda,
                                    long a_step, const float* b, int, int ldb, long b_step,
                                    const float* beta, const float* c, int, int ldc, long c_step,
                                    float* d, int, int ldd, long d_step, int batch) {
  constexpr int kAsIs = 111, kFloat = 151;
  if (driver().blas_error) return driver().blas_error;
  occupy_gpu();
  if (type != kFloat) return 0;
  Gemm gemm{a_form != kAsIs, b_form != kAsIs, m, n, k, lda, ldb, ldc, ldd, *alpha, *beta};
  launch(handle->stream, [=] {
    for (long i = 0; i < batch; ++i)
      gemm(a + i * a_step, b + i * b_step, c + i * c_step, d + i * d_step);
  });
  return 0;
}

int rocblas_gemm_ex(BlasHandle* handle, int a_form, int b_form, int m, int n, int k,
                    const float* alpha, const float* a, int type, int lda, const float* b, int,
                    int ldb, const float* beta, const float* c, int, int ldc, float* d, int,
                    int ldd) {
  return rocblas_gemm_strided_batched_ex(handle, a_form, b_form, m, n, k, alpha, a, type, lda, 0, b,
                                         type, ldb, 0, beta, c, type, ldc, 0, d, type, ldd, 0, 1);
}
}
