// The float arithmetic that the stand-in libraries share. Tensors are packed and row-major.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <vector>

using Lengths = std::vector<long>;

inline long element_count(const Lengths& lengths, size_t first_axis = 0) {
  return std::accumulate(lengths.begin() + first_axis, lengths.end(), 1L, std::multiplies<>());
}

// Where element `index` of a result is found in an operand that is broadcast to it.
inline long broadcast_index(long index, const Lengths& result, const Lengths& operand) {
  long found = 0, stride = 1;
  auto full = result.rbegin();
  for (auto own = operand.rbegin(); own != operand.rend(); ++own, ++full) {
    found += index % *full % *own * stride;
    index /= *full;
    stride *= *own;
  }
  return found;
}

// D = alpha * A * B + beta * C. Column-major, as in BLAS.
struct Gemm {
  bool transpose_a, transpose_b;
  long m, n, k, lda, ldb, ldc, ldd;
  float alpha = 1, beta = 0;

  void operator()(const float* a, const float* b, const float* c, float* d) const {
    for (long column = 0; column < n; ++column) {
      float* out = d + column * ldd;
      for (long row = 0; row < m; ++row) out[row] = beta ? beta * c[column * ldc + row] : 0;
      for (long i = 0; i < k; ++i) {
        float factor = alpha * b[transpose_b ? i * ldb + column : column * ldb + i];
        if (transpose_a)
          for (long row = 0; row < m; ++row) out[row] += factor * a[row * lda + i];
        else
          for (long row = 0; row < m; ++row) out[row] += factor * a[i * lda + row];
      }
    }
  }
};

// Y = X * W, with channels first and any number of spatial axes. A transposed convolution is the
// same sum run backwards, from Y to X.
struct Convolution {
  Lengths x, w, y;
  Lengths pads, strides, dilations;  // for each spatial axis; `pads` are those at its start
  long groups = 1;

  bool consistent() const {
    size_t rank = pads.size() + 2;
    return x.size() == rank && w.size() == rank && y.size() == rank && x[0] == y[0] &&
           x[1] == w[1] * groups && y[1] == w[0] && w[0] % groups == 0;
  }

  void forward(const float* x_data, const float* w_data, float* y_data) const {
    std::fill_n(y_data, element_count(y), 0.f);
    each_term([=](long in, long tap, long out) { y_data[out] += x_data[in] * w_data[tap]; });
  }

  void backward(const float* y_data, const float* w_data, float* x_data) const {
    std::fill_n(x_data, element_count(x), 0.f);
    each_term([=](long in, long tap, long out) { x_data[in] += y_data[out] * w_data[tap]; });
  }

 private:
  // For each pixel of Y, the pixel of X under one tap of the filter, or -1 in the padding.
  Lengths pixels_under(long tap) const {
    Lengths pixels = {0};
    for (size_t axis = 0; axis < pads.size(); ++axis) {
      long offset = tap / element_count(w, axis + 3) % w[axis + 2] * dilations[axis] - pads[axis];
      Lengths longer;
      for (long outer : pixels)
        for (long step = 0; step < y[axis + 2]; ++step) {
          long place = step * strides[axis] + offset;
          bool inside = outer >= 0 && place >= 0 && place < x[axis + 2];
          longer.push_back(inside ? outer * x[axis + 2] + place : -1);
        }
      pixels = std::move(longer);
    }
    return pixels;
  }

  // Gives `visit` the indices into X, W and Y of every product in the sum.
  template <class Visit>
  void each_term(Visit visit) const {
    long taps = element_count(w, 2), x_pixels = element_count(x, 2), y_pixels = element_count(y, 2);
    for (long tap = 0; tap < taps; ++tap) {
      Lengths pixels = pixels_under(tap);
      for (long y_plane = 0; y_plane < y[0] * y[1]; ++y_plane) {
        long image = y_plane / y[1], filter = y_plane % y[1], group = filter / (w[0] / groups);
        for (long channel = 0; channel < w[1]; ++channel) {
          long x_plane = image * x[1] + group * w[1] + channel;
          long weight = (filter * w[1] + channel) * taps + tap;
          for (long pixel = 0; pixel < y_pixels; ++pixel)
            if (pixels[pixel] >= 0)
              visit(x_plane * x_pixels + pixels[pixel], weight, y_plane * y_pixels + pixel);
        }
      }
    }
  }
};
