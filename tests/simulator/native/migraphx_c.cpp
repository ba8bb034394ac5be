// A stand-in for MIGraphX's C API. Every program copies its first float input to its output.
// Compiling allocates the size of the model for weights and four times the input for scratch.
#include <dlfcn.h>

#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "launch.h"

namespace {

constexpr int kFailed = 4;
constexpr const char* kOutput = "main:#output_0";

struct Shape {
  std::vector<size_t> lengths, strides;
  size_t bytes() const {
    size_t size = sizeof(float);
    for (size_t length : lengths) size *= length;
    return size;
  }
};
struct Argument {
  Shape shape;
  void* data;
};
struct Program {
  std::string input;
  Shape shape;
  size_t model_size = 0;
  std::vector<std::shared_ptr<void>> buffers;
  bool compiled = false;
};
using InputShapes = std::map<std::string, std::vector<size_t>>;
using Arguments = std::map<std::string, Argument>;

// As in MIGraphX, the GPU target is a library of its own, opened when it is first asked for.
template <class Function>
Function* gpu_target(const char* name) {
  static void* library = dlopen("libmigraphx_gpu.so", RTLD_LAZY);
  return reinterpret_cast<Function*>(dlsym(library, name));
}

uint64_t varint(std::string_view& data) {
  uint64_t value = 0;
  for (int shift = 0;; shift += 7) {
    unsigned char byte = data.front();
    data.remove_prefix(1);
    value |= uint64_t(byte & 127) << shift;
    if (byte < 128) return value;
  }
}

// The values of one field of a protobuf message, as bytes.
std::vector<std::string_view> fields(std::string_view message, uint64_t number) {
  std::vector<std::string_view> found;
  while (!message.empty()) {
    uint64_t key = varint(message), type = key & 7;
    std::string_view start = message;
    uint64_t size = type == 5 ? 4 : type == 1 ? 8 : varint(message);
    if (key >> 3 == number) found.push_back(type == 0 ? start : message.substr(0, size));
    if (type != 0) message.remove_prefix(size);
  }
  return found;
}

std::vector<size_t> declared_lengths(std::string_view input) {
  std::vector<size_t> lengths;
  for (auto dimension : fields(fields(fields(fields(input, 2)[0], 1)[0], 2)[0], 1)) {
    auto value = fields(dimension, 1);
    lengths.push_back(value.empty() ? 1 : varint(value[0]));
  }
  return lengths;
}

template <class T, class Value>
int give(T* out, Value value) {
  *out = value;
  return 0;
}

}  // namespace

#define DESTROY(name, Type) \
  int migraphx_##name##_destroy(Type* object) { return delete object, 0; }

extern "C" {

DESTROY(onnx_options, InputShapes)
DESTROY(program, Program)
DESTROY(program_parameter_shapes, Program)
DESTROY(program_parameters, Arguments)
DESTROY(argument, Argument)
DESTROY(arguments, Argument)
DESTROY(shapes, Shape)

int migraphx_target_create(void** out, const char*) {
  return give(out, gpu_target<void>("gpu_allocate"));
}
int migraphx_compile_options_create(void** out) { return give(out, out); }
int migraphx_onnx_options_create(InputShapes** out) { return give(out, new InputShapes); }
int migraphx_onnx_options_set_input_parameter_shape(InputShapes* options, const char* name,
                                                    size_t* lengths, size_t rank) {
  return give(&(*options)[name], std::vector<size_t>(lengths, lengths + rank));
}

int migraphx_program_create(Program** out) { return give(out, new Program); }
int migraphx_parse_onnx_buffer(Program** out, const char* data, size_t size, InputShapes* options) {
  auto input = fields(fields({data, size}, 7)[0], 11)[0];
  std::string name(fields(input, 1)[0]);
  auto lengths = options->count(name) ? options->at(name) : declared_lengths(input);
  return give(out, new Program{name, {lengths, std::vector<size_t>(lengths.size(), 1)}, size});
}
int migraphx_program_compile(Program* program, void*, void*) {
  std::vector<std::shared_ptr<void>> buffers;
  for (size_t size : {program->model_size, 4 * program->shape.bytes()}) {
    bool on_host = false;
    void* buffer = gpu_target<void*(size_t, bool*)>("gpu_allocate")(size, &on_host);
    if (!buffer) return kFailed;
    auto release = gpu_target<void(void*, bool)>("gpu_release");
    buffers.emplace_back(buffer, [=](void* pointer) { release(pointer, on_host); });
  }
  program->buffers = buffers;
  return give(&program->compiled, true);
}
int migraphx_program_run_async(Argument** out, Program* program, Arguments* arguments, void* stream,
                               const char*) {
  if (!program->compiled) return kFailed;
  occupy_gpu();
  Argument& output = arguments->at(kOutput);
  hipStreamSynchronize(stream);
  hipMemcpy(output.data, arguments->at(program->input).data, program->shape.bytes(), 3);
  return give(out, new Argument(output));
}

int migraphx_program_get_parameter_shapes(Program** out, Program* program) {
  return give(out, new Program{program->input, program->shape});
}
int migraphx_program_parameter_shapes_size(size_t* out, Program*) { return give(out, 2); }
int migraphx_program_parameter_shapes_names(const char** out, Program* program) {
  return give(out, program->input.c_str()), give(out + 1, kOutput);
}
int migraphx_program_parameter_shapes_get(Shape** out, Program* program, const char*) {
  return give(out, &program->shape);
}
int migraphx_program_get_output_shapes(Shape** out, Program* program) {
  return give(out, new Shape(program->shape));
}
int migraphx_shapes_size(size_t* out, Shape*) { return give(out, 1); }
int migraphx_shapes_get(Shape** out, Shape* shapes, size_t) { return give(out, shapes); }
int migraphx_shape_lengths(size_t** out, size_t* rank, Shape* shape) {
  return give(out, shape->lengths.data()), give(rank, shape->lengths.size());
}
int migraphx_shape_strides(size_t** out, size_t* rank, Shape* shape) {
  return give(out, shape->strides.data()), give(rank, shape->strides.size());
}
int migraphx_shape_type(int* out, Shape*) { return give(out, 4); }  // float

int migraphx_program_parameters_create(Arguments** out) { return give(out, new Arguments); }
int migraphx_program_parameters_add(Arguments* arguments, const char* name, Argument* argument) {
  return give(&(*arguments)[name], *argument);
}
int migraphx_argument_create(Argument** out, Shape* shape, void* data) {
  return give(out, new Argument{*shape, data});
}
int migraphx_argument_shape(Shape** out, Argument* argument) { return give(out, &argument->shape); }
int migraphx_arguments_size(size_t* out, Argument*) { return give(out, 1); }
}
