// The ONNX operators that the stand-in MIGraphX computes, all on floats.
#pragma once

#include <cmath>
#include <map>

#include "arithmetic.h"
#include "protobuf.h"

// A valid model that is beyond the stand-in. Any other exception means that the model is wrong.
struct NotComputed : std::runtime_error {
  using runtime_error::runtime_error;
};

using Operands = std::vector<const float*>;

// An operator, once the shapes of its operands are known.
struct Operation {
  Lengths result;
  std::function<void(const Operands&, float*)> compute;
};

using Shapes = std::vector<Lengths>;
using Operator = std::function<Operation(Message node, const Shapes&)>;

namespace operators {

enum {
  kName = 1,
  kReal = 2,
  kInteger = 3,
  kText = 4,
  kGraph = 6,
  kIntegers = 8
};  // AttributeProto

inline Message attribute(Message node, std::string_view name) {
  for (Message candidate : node.all(5))
    if (candidate[kName].bytes == name) return candidate;
  return {};
}

inline void require(bool condition, const char* problem) {
  if (!condition) throw std::runtime_error(problem);
}

inline Lengths broadcast(Lengths a, Lengths b) {
  if (a.size() < b.size()) std::swap(a, b);
  auto longer = a.rbegin();
  for (auto other = b.rbegin(); other != b.rend(); ++other, ++longer) {
    require(*longer == *other || *longer == 1 || *other == 1, "the shapes do not broadcast");
    if (*longer == 1) *longer = *other;
  }
  return a;
}

inline Operator unary(float (*function)(float)) {
  return [=](Message, const Shapes& in) -> Operation {
    return {in.at(0), [=, count = element_count(in[0])](const Operands& x, float* y) {
              std::transform(x[0], x[0] + count, y, function);
            }};
  };
}

inline Operator binary(float (*function)(float, float)) {
  return [=](Message, const Shapes& in) -> Operation {
    Lengths out = broadcast(in.at(0), in.at(1));
    return {out, [=](const Operands& x, float* y) {
              for (long i = 0, count = element_count(out); i < count; ++i)
                y[i] = function(x[0][broadcast_index(i, out, in[0])],
                                x[1][broadcast_index(i, out, in[1])]);
            }};
  };
}

// Row-major A * B is column-major B * A. A vector is a row on the left and a column on the right,
// and the result loses that axis.
inline Operation matmul(Message, const Shapes& in) {
  Lengths a = in.at(0), b = in.at(1);
  require(!a.empty() && !b.empty(), "MatMul: an operand is a scalar");
  bool a_is_vector = a.size() == 1, b_is_vector = b.size() == 1;
  if (a_is_vector) a.insert(a.begin(), 1);
  if (b_is_vector) b.push_back(1);
  long rows = a.end()[-2], inner = a.back(), columns = b.back();
  require(inner == b.end()[-2], "MatMul: the inner dimensions differ");
  Lengths a_batch(a.begin(), a.end() - 2), b_batch(b.begin(), b.end() - 2);
  Lengths batch = broadcast(a_batch, b_batch), out = batch;
  if (!a_is_vector) out.push_back(rows);
  if (!b_is_vector) out.push_back(columns);
  Gemm gemm{false, false, columns, rows, inner, columns, inner, columns, columns};
  return {out, [=](const Operands& x, float* y) {
            for (long i = 0; i < element_count(batch); ++i)
              gemm(x[1] + broadcast_index(i, batch, b_batch) * inner * columns,
                   x[0] + broadcast_index(i, batch, a_batch) * rows * inner, nullptr,
                   y + i * rows * columns);
          }};
}

// ONNX Runtime turns a MatMul and an Add into this.
inline Operation gemm(Message node, const Shapes& in) {
  const Lengths &a = in.at(0), &b = in.at(1);
  require(a.size() == 2 && b.size() == 2, "Gemm: an operand is not a matrix");
  bool flip_a = attribute(node, "transA").integer(kInteger);
  bool flip_b = attribute(node, "transB").integer(kInteger);
  require(a[!flip_a] == b[flip_b], "Gemm: the inner dimensions differ");
  Lengths out = {a[flip_a], b[!flip_b]};
  bool has_c = in.size() > 2;
  require(!has_c || broadcast(out, in[2]) == out, "Gemm: C does not broadcast");
  Gemm product{flip_b, flip_a, out[1], out[0], b[flip_b], b[1], a[1], out[1], out[1]};
  product.alpha = attribute(node, "alpha").real(kReal, 1);
  product.beta = has_c ? attribute(node, "beta").real(kReal, 1) : 0;
  return {out, [=](const Operands& x, float* y) {
            for (long i = 0; has_c && i < out[0] * out[1]; ++i)
              y[i] = x[2][broadcast_index(i, out, in[2])];
            product(x[1], x[0], y, y);
          }};
}

inline Operation convolution(Message node, const Shapes& in) {
  bool transposed = node[4].bytes == "ConvTranspose";
  const Lengths &x = in.at(0), &w = in.at(1);
  require(x.size() > 2 && x.size() == w.size(), "convolution: the ranks differ");
  auto auto_pad = attribute(node, "auto_pad")[kText].bytes;
  if (auto_pad.substr(0, 4) == "SAME" || !attribute(node, "output_shape").bytes.empty())
    throw NotComputed("a convolution with implied padding");
  size_t rank = x.size() - 2;
  auto list = [&](const char* name, size_t size, long absent) {
    Lengths values = attribute(node, name).integers(kIntegers);
    values.resize(size, absent);
    return values;
  };
  Lengths pads = list("pads", 2 * rank, 0), extra = list("output_padding", rank, 0);
  Convolution sum;
  sum.pads = list("pads", rank, 0);
  sum.strides = list("strides", rank, 1);
  sum.dilations = list("dilations", rank, 1);
  sum.groups = attribute(node, "group").integer(kInteger, 1);

  Lengths out = {x[0], transposed ? w[1] * sum.groups : w[0]};
  for (size_t axis = 0; axis < rank; ++axis) {
    long reach = (w[axis + 2] - 1) * sum.dilations[axis] + 1 - pads[axis] - pads[axis + rank];
    long length = x[axis + 2], stride = sum.strides[axis];
    require(transposed || length >= reach, "convolution: the filter is larger than the input");
    out.push_back(transposed ? (length - 1) * stride + reach + extra[axis]
                             : (length - reach) / stride + 1);
  }
  sum.x = transposed ? out : x;
  sum.w = w;
  sum.y = transposed ? x : out;
  require(sum.consistent(), "convolution: the channels do not match");
  return {out, [=](const Operands& data, float* y) {
            transposed ? sum.backward(data[0], data[1], y) : sum.forward(data[0], data[1], y);
            if (data.size() < 3) return;
            for (long i = 0, pixels = element_count(out, 2); i < out[0] * out[1] * pixels; ++i)
              y[i] += data[2][i / pixels % out[1]];
          }};
}

inline const std::map<std::string, Operator>& table() {
  static const auto* instance = new std::map<std::string, Operator>{
      {"Add", binary([](float a, float b) { return a + b; })},
      {"Conv", convolution},
      {"ConvTranspose", convolution},
      {"Gemm", gemm},
      {"Identity", unary([](float x) { return x; })},
      {"MatMul", matmul},
      {"Mul", binary([](float a, float b) { return a * b; })},
      {"Relu", unary([](float x) { return std::max(x, 0.f); })},
      {"Sinh", unary([](float x) { return std::sinh(x); })},
  };
  return *instance;
}

}  // namespace operators
