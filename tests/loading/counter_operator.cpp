// A custom operator that keeps state: test.Count adds the number of its runs so far to its input.
#include <onnxruntime_c_api.h>

#include <cstdlib>

namespace {

constexpr uint32_t kOldestApi = 17;
const OrtApi* api = nullptr;

void check(OrtStatus* status) {
  if (status) abort();
}

void compute(void* kernel, OrtKernelContext* context) {
  const OrtValue* input;
  OrtValue* output;
  OrtTensorTypeAndShapeInfo* info;
  int64_t shape[2];
  void *x, *y;
  check(api->KernelContext_GetInput(context, 0, &input));
  check(api->GetTensorTypeAndShape(input, &info));
  check(api->GetDimensions(info, shape, 2));
  api->ReleaseTensorTypeAndShapeInfo(info);
  check(api->KernelContext_GetOutput(context, 0, shape, 2, &output));
  check(api->GetTensorMutableData(const_cast<OrtValue*>(input), &x));
  check(api->GetTensorMutableData(output, &y));
  float runs = (*static_cast<float*>(kernel))++;
  for (int64_t i = 0; i < shape[0] * shape[1]; ++i)
    static_cast<float*>(y)[i] = static_cast<float*>(x)[i] + runs;
}

}  // namespace

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base) {
  api = base->GetApi(kOldestApi);
  static OrtCustomOp count = {13};  // this version of the struct has only the functions below
  count.CreateKernel = [](auto...) -> void* { return new float(0); };
  count.KernelDestroy = [](void* kernel) { delete static_cast<float*>(kernel); };
  count.KernelCompute = compute;
  count.GetName = [](auto) { return "Count"; };
  count.GetExecutionProviderType = [](auto) -> const char* { return nullptr; };
  count.GetInputTypeCount = count.GetOutputTypeCount = [](auto) -> size_t { return 1; };
  count.GetInputType =
      count.GetOutputType = [](auto, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; };
  count.GetInputCharacteristic =
      count.GetOutputCharacteristic = [](auto, size_t) { return INPUT_OUTPUT_REQUIRED; };
  count.GetInputMemoryType = [](auto, size_t) { return OrtMemTypeDefault; };
  OrtCustomOpDomain* domain;
  check(api->CreateCustomOpDomain("test", &domain));
  check(api->CustomOpDomain_Add(domain, &count));
  return api->AddCustomOpDomain(options, domain);
}
