// A later plugin hands MIGraphX its weights with this function (mgx_in_memory_initializers.cc).
// Its C signature has not been read, so this build imports it and never calls it.
#include "tested.cpp"

extern "C" __attribute__((weak)) int migraphx_onnx_options_set_external_initializer();

void* imported_function() {
  return reinterpret_cast<void*>(migraphx_onnx_options_set_external_initializer);
}
