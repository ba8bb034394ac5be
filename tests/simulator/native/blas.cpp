// A stand-in for hipBLAS and rocBLAS that multiplies float matrices on the host.
#include "state.h"

extern "C" {

void simulatorLaunch();

int hipblasCreate(void** handle) { return *handle = reinterpret_cast<void*>(8), 0; }

// Column-major, as in BLAS.
int rocblas_gemm_ex(void*, int transpose_a, int transpose_b, int m, int n, int k,
                    const float* alpha, const float* a, int type, int lda, const float* b, int,
                    int ldb, const float* beta, const float* c, int, int ldc, float* d, int,
                    int ldd) {
  constexpr int kAsIs = 111, kFloat = 151;
  if (driver().blas_error) return driver().blas_error;
  simulatorLaunch();
  if (driver().skip_arithmetic || type != kFloat) return 0;
  for (long column = 0; column < n; ++column) {
    float* out = d + column * ldd;
    for (long row = 0; row < m; ++row) out[row] = *beta ? *beta * c[column * ldc + row] : 0;
    for (long i = 0; i < k; ++i) {
      float factor = *alpha * b[transpose_b == kAsIs ? column * ldb + i : i * ldb + column];
      if (transpose_a == kAsIs)
        for (long row = 0; row < m; ++row) out[row] += factor * a[i * lda + row];
      else
        for (long row = 0; row < m; ++row) out[row] += factor * a[row * lda + i];
    }
  }
  return 0;
}
}
