// A stand-in for MIOpen. It computes float convolutions, biases and ReLU on the host. Like the real
// one it knows a tensor only by its descriptor, so a stale descriptor gives a wrong answer.
#include <cstring>

#include "arithmetic.h"
#include "client.cpp"
#include "launch.h"
#include "rocblas.h"

namespace {

enum { kBadParameter = 3, kNotImplemented = 6, kUnsupported = 8 };
constexpr int kFloat = 1, kAdd = 0, kRelu = 3;

struct Tensor {
  int type = kFloat;
  Lengths lengths;
};
struct Activation {
  int mode = 0;
};

// A convolution has two algorithms here: one that needs the workspace, and one that needs none.
enum { kGemm, kDirect };
struct Choice {  // miopenConvAlgoPerf_t
  int algorithm;
  float time;
  size_t workspace;
};

size_t workspace_for(int algorithm) {
  return algorithm == kGemm ? driver().convolution_workspace.load() : 0;
}

int search(size_t offered, int* count, Choice* best) {
  if (driver().search_error) return driver().search_error;
  int algorithm = workspace_for(kGemm) && offered >= workspace_for(kGemm) ? kGemm : kDirect;
  *best = {algorithm, 0, workspace_for(algorithm)};
  *count = 1;
  return 0;
}

struct Workspace {
  void* data;
  size_t size;
};

int convolve(BlasHandle* handle, const Convolution* settings, const Tensor* x, const Tensor* w,
             const Tensor* y, int algorithm, Workspace workspace,
             std::function<void(const Convolution&)> compute) {
  if (!settings || !x || !w || !y) return kBadParameter;
  Convolution convolution = *settings;
  convolution.x = x->lengths;
  convolution.w = w->lengths;
  convolution.y = y->lengths;
  if (!convolution.consistent() || (workspace.size && !workspace.data)) return kBadParameter;
  if (x->type != kFloat) return 0;
  launch(handle->stream, [=] {
    if (algorithm == kGemm && workspace.size) memset(workspace.data, 0xff, workspace.size);
    compute(convolution);
  });
  return 0;
}

template <class T>
int create(T** out) {
  *out = new T;
  return 0;
}

}  // namespace

extern "C" {

const char* miopenGetErrorString(unsigned status) {
  static const char* names[] = {
      "miopenStatusSuccess",        "miopenStatusNotInitialized", "miopenStatusInvalidValue",
      "miopenStatusBadParm",        "miopenStatusAllocFailed",    "miopenStatusInternalError",
      "miopenStatusNotImplemented", "miopenStatusUnknownError",   "miopenStatusUnsupportedOp"};
  return status < std::size(names) ? names[status] : "Unknown error status";
}

// All that a handle has here is the rocBLAS handle that the real one makes for itself.
int miopenCreate(BlasHandle** handle) { return rocblas_create_handle(handle); }
int miopenDestroy(BlasHandle* handle) { return rocblas_destroy_handle(handle); }
int miopenSetStream(BlasHandle* handle, void* stream) { return rocblas_set_stream(handle, stream); }

int miopenCreateTensorDescriptor(Tensor** out) { return create(out); }
int miopenDestroyTensorDescriptor(Tensor* tensor) { return delete tensor, 0; }
int miopenSetTensorDescriptor(Tensor* tensor, int type, int rank, const int* lengths, const int*) {
  *tensor = {type, Lengths(lengths, lengths + rank)};
  return 0;
}

int miopenCreateConvolutionDescriptor(Convolution** out) { return create(out); }
int miopenDestroyConvolutionDescriptor(Convolution* settings) { return delete settings, 0; }
int miopenSetConvolutionGroupCount(Convolution* settings, int groups) {
  return settings->groups = groups, 0;
}
int miopenInitConvolutionNdDescriptor(Convolution* settings, int rank, const int* pads,
                                      const int* strides, const int* dilations, int) {
  settings->pads.assign(pads, pads + rank);
  settings->strides.assign(strides, strides + rank);
  settings->dilations.assign(dilations, dilations + rank);
  return 0;
}

int miopenConvolutionForwardGetWorkSpaceSize(void*, void*, void*, void*, void*, size_t* size) {
  return *size = workspace_for(kGemm), 0;
}
int miopenFindConvolutionForwardAlgorithm(void*, void*, void*, void*, void*, void*, void*, void*,
                                          int, int* count, Choice* best, void*, size_t offered) {
  return search(offered, count, best);
}
int miopenFindConvolutionBackwardDataAlgorithm(void*, void*, void*, void*, void*, void*, void*,
                                               void*, int, int* count, Choice* best, void*,
                                               size_t offered) {
  return search(offered, count, best);
}

int miopenConvolutionForward(BlasHandle* handle, const void*, const Tensor* x, const float* x_data,
                             const Tensor* w, const float* w_data, const Convolution* settings,
                             int algorithm, const void*, const Tensor* y, float* y_data,
                             void* workspace, size_t size) {
  return convolve(handle, settings, x, w, y, algorithm, {workspace, size},
                  [=](const Convolution& sum) { sum.forward(x_data, w_data, y_data); });
}
int miopenConvolutionBackwardData(BlasHandle* handle, const void*, const Tensor* y,
                                  const float* y_data, const Tensor* w, const float* w_data,
                                  const Convolution* settings, int algorithm, const void*,
                                  const Tensor* x, float* x_data, void* workspace, size_t size) {
  return convolve(handle, settings, x, w, y, algorithm, {workspace, size},
                  [=](const Convolution& sum) { sum.backward(y_data, w_data, x_data); });
}

// C = a_scale * A + b_scale * B + c_scale * C, where B is broadcast.
int miopenOpTensor(BlasHandle* handle, int operation, const float* a_scale, const Tensor* a,
                   const float* a_data, const float* b_scale, const Tensor* b, const float* b_data,
                   const float* c_scale, const Tensor* c, float* c_data) {
  if (!a || !b || !c || b->lengths.size() != c->lengths.size()) return kBadParameter;
  if (operation != kAdd) return kNotImplemented;
  if (c->type != kFloat) return 0;
  launch(handle->stream, [=, p = *a_scale, q = *b_scale, r = *c_scale, b = *b, c = *c] {
    for (long i = 0, count = element_count(c.lengths); i < count; ++i) {
      float sum = p * a_data[i] + q * b_data[broadcast_index(i, c.lengths, b.lengths)];
      c_data[i] = r ? sum + r * c_data[i] : sum;
    }
  });
  return 0;
}
int miopenConvolutionForwardBias(BlasHandle* handle, const float* alpha, const Tensor* b,
                                 const float* b_data, const float* beta, const Tensor* y,
                                 float* y_data) {
  return miopenOpTensor(handle, kAdd, alpha, y, y_data, alpha, b, b_data, beta, y, y_data);
}

// MIOpen fuses only some convolutions, and this one none. ONNX Runtime then makes separate calls.
int miopenExecuteFusionPlan() { return kUnsupported; }
int miopenCreateActivationDescriptor(Activation** out) { return create(out); }
int miopenDestroyActivationDescriptor(Activation* activation) { return delete activation, 0; }
int miopenSetActivationDescriptor(Activation* activation, int mode) {
  return activation->mode = mode, 0;
}
int miopenActivationForward(BlasHandle* handle, const Activation* activation, const void*,
                            const Tensor* x, const float* x_data, const void*, const Tensor*,
                            float* y_data) {
  if (!activation || !x) return kBadParameter;
  if (activation->mode != kRelu) return kNotImplemented;
  if (x->type != kFloat) return 0;
  launch(handle->stream, [=, count = element_count(x->lengths)] {
    for (long i = 0; i < count; ++i) y_data[i] = std::max(x_data[i], 0.f);
  });
  return 0;
}

int miopenGetReductionIndicesSize(void*, void*, void*, void*, size_t* size) { return *size = 0; }
int miopenGetReductionWorkspaceSize(void*, void*, void*, void*, size_t* size) { return *size = 0; }
}
