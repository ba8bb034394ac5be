// What the stand-in plugin calls in HIP and MIGraphX, and how it reports their failures.
#pragma once

#define ORT_API_MANUAL_INIT
#include <onnxruntime_cxx_api.h>

#include <memory>
#include <stdexcept>
#include <string>

#include "../native/hip_api.h"

extern "C" {

int hipGetDeviceCount(int* count);
int hipSetDevice(int ordinal);
int hipMemcpyWithStream(void* to, const void* from, size_t size, int kind, void* stream);
int hipStreamCreateWithFlags(void** stream, unsigned flags);
int hipStreamDestroy(void* stream);

// Every object of MIGraphX is an opaque pointer.
int migraphx_get_onnx_operators_size(size_t*);
int migraphx_get_onnx_operator_name_at_index(const char**, size_t);
int migraphx_target_create(void**, const char*);
int migraphx_target_destroy(void*);
int migraphx_onnx_options_create(void**);
int migraphx_onnx_options_destroy(void*);
int migraphx_onnx_options_set_external_data_path(void*, const char*);
int migraphx_onnx_options_set_input_parameter_shape(void*, const char*, const int64_t*, size_t);
int migraphx_parse_onnx_buffer(void**, const void*, size_t, void*);
int migraphx_quantize_fp16(void*);
int migraphx_compile_options_create(void**);
int migraphx_compile_options_destroy(void*);
int migraphx_compile_options_set_fast_math(void*, bool);
int migraphx_compile_options_set_exhaustive_tune_flag(void*, bool);
int migraphx_file_options_create(void**);
int migraphx_file_options_destroy(void*);
int migraphx_save(void*, const char*, void*);
int migraphx_load(void**, const char*, void*);
int migraphx_program_create(void**);
int migraphx_program_destroy(void*);
int migraphx_program_compile(void*, void*, void*);
int migraphx_program_run_async(void**, void*, void*, void*, const char*);
int migraphx_program_get_parameter_shapes(void**, void*);
int migraphx_program_parameter_shapes_destroy(void*);
int migraphx_program_parameter_shapes_get(void**, void*, const char*);
int migraphx_program_parameters_create(void**);
int migraphx_program_parameters_destroy(void*);
int migraphx_program_parameters_add(void*, const char*, void*);
int migraphx_shape_lengths(const int64_t**, size_t*, void*);
int migraphx_argument_create(void**, void*, const void*);
int migraphx_argument_destroy(void*);
int migraphx_arguments_destroy(void*);
}

constexpr uint32_t kAmd = 0x1002;

inline void check_hip(int status) {
  if (status) throw std::runtime_error("HIP failure " + std::to_string(status));
}

// MIGraphX's C++ header says no more than this, whatever has failed.
inline void check(int status) {
  if (status) throw std::runtime_error("Failed to call function");
}

using Handle = std::shared_ptr<void>;

template <class Create, class... Arguments>
Handle make(int (*destroy)(void*), Create create, Arguments... arguments) {
  void* object = nullptr;
  check(create(&object, arguments...));
  return {object, destroy};
}

// To ONNX Runtime, each of the plugin's failures is an EP_FAIL.
template <class Action>
OrtStatus* attempt(Action action) noexcept {
  try {
    action();
    return nullptr;
  } catch (const std::exception& error) {
    return Ort::GetApi().CreateStatus(ORT_EP_FAIL, error.what());
  }
}
