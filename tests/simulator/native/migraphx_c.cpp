// A stand-in for MIGraphX's C API. It computes the operators in migraphx_operators.h on the host.
// A model with any other takes its memory and runs, but says on stderr that its outputs are NaN.
#include <fstream>
#include <iostream>
#include <sstream>

#include "migraphx_program.h"

namespace {

// Element types in MIGraphX's order since ROCm 7.1, as ONNX numbers them.
const std::vector<int> kElements = {0, 0, 9, 10, 1, 11, 2, 3, 4, 5, 6, 7, 12, 13};

struct Shape {
  TensorType type;
  Lengths lengths, strides;

  // A scalar has one element, and a stride of 0.
  Shape(const TensorType& type) : type(type), lengths(type.lengths) {
    for (size_t axis = 1; axis <= lengths.size(); ++axis)
      strides.push_back(element_count(lengths, axis));
    if (lengths.empty()) lengths = {1}, strides = {0};
  }
};
struct Argument {
  Shape shape;
  void* data;
};
struct Ignored {};  // a target, or options that change nothing here
using ShapeList = std::vector<Shape>;
using ArgumentList = std::vector<Argument>;
using NamedShapes = std::map<std::string, Shape>;
using NamedArguments = std::map<std::string, Argument>;

// Every failure has the same status, and its reason goes to stderr alone (try_ in
// src/api/api.cpp).
template <class Action>
int attempt(Action action, const char* function = __builtin_FUNCTION()) {
  try {
    action();
    return 0;
  } catch (const std::exception& error) {
    if (driver().old_heading)
      std::cerr << "MIGraphX Error: " << error.what() << std::endl;
    else
      std::cerr << function << ": Error: " << error.what() << std::endl;
    return 4;
  }
}

template <class T, class Value>
int give(T* out, Value value) {
  *out = value;
  return 0;
}

Program::Buffers checked_buffers(const Program& program, const NamedArguments& arguments) {
  Program::Buffers buffers;
  for (const Value* parameter : program.parameters()) {
    auto given = arguments.find(parameter->name);
    if (given == arguments.end())
      throw std::runtime_error("Parameter not found: " + parameter->name);
    if (!(given->second.shape.type == parameter->type))
      throw std::runtime_error("Incorrect shape for parameter: " + parameter->name);
    buffers[parameter->name] = given->second.data;
  }
  return buffers;
}

}  // namespace

#define DESTROY(name, Type) \
  int migraphx_##name##_destroy(Type* object) { return delete object, 0; }

extern "C" {

DESTROY(target, Ignored)
DESTROY(compile_options, Ignored)
DESTROY(file_options, Ignored)
DESTROY(onnx_options, Source)
DESTROY(program, Program)
DESTROY(program_parameter_shapes, NamedShapes)
DESTROY(program_parameters, NamedArguments)
DESTROY(argument, Argument)
DESTROY(arguments, ArgumentList)
DESTROY(shape, Shape)
DESTROY(shapes, ShapeList)

int migraphx_get_onnx_operators_size(size_t* out) { return give(out, operators::table().size()); }
int migraphx_get_onnx_operator_name_at_index(const char** out, size_t index) {
  return attempt([&] {
    operators::require(index < operators::table().size(), "no operator has this index");
    *out = std::next(operators::table().begin(), index)->first.c_str();
  });
}

int migraphx_target_create(Ignored** out, const char*) { return target(), give(out, new Ignored); }
int migraphx_compile_options_create(Ignored** out) { return give(out, new Ignored); }
int migraphx_compile_options_set_fast_math(Ignored*, bool) { return 0; }
int migraphx_compile_options_set_exhaustive_tune_flag(Ignored*, bool) { return 0; }
int migraphx_compile_options_set_advance_backend_options(Ignored*, const char*, ...) { return 0; }
int migraphx_file_options_create(Ignored** out) { return give(out, new Ignored); }

int migraphx_onnx_options_create(Source** out) { return give(out, new Source); }
int migraphx_onnx_options_set_external_data_path(Source* options, const char* folder) {
  return give(&options->folder, folder);
}
int migraphx_onnx_options_set_input_parameter_shape(Source* options, const char* name,
                                                    const long* lengths, size_t rank) {
  return give(&options->input_lengths[name], Lengths(lengths, lengths + rank));
}
int migraphx_parse_onnx_buffer(Program** out, const char* data, size_t size, Source* options) {
  return attempt(
      [&] { *out = new Program({{data, size}, options->input_lengths, options->folder, {}}); });
}

int migraphx_program_create(Program** out) { return give(out, new Program); }
int migraphx_program_assign_to(Program* program, const Program* other) {
  return give(program, *other);
}
int migraphx_quantize_fp16(Program* program) { return program->quantize(10), 0; }
int migraphx_quantize_bf16(Program* program) { return program->quantize(7), 0; }
int migraphx_program_compile(Program* program, void*, void*) {
  return attempt([&] { program->compile(); });
}
int migraphx_program_run_async(ArgumentList** out, Program* program, NamedArguments* arguments,
                               void* stream, const char*) {
  return attempt([&] {
    program->run(checked_buffers(*program, *arguments), stream);
    *out = new ArgumentList;
    for (int output : program->graph().outputs)
      (*out)->push_back(arguments->at(program->graph().values[output].name));
  });
}

int migraphx_save(Program* program, const char* path, void*) {
  return attempt([&] {
    std::ofstream file(path, std::ios::binary);
    if (!(file << program->save() << std::flush))
      throw std::runtime_error(std::string("Error writing file: ") + path);
  });
}
int migraphx_load(Program** out, const char* path, void*) {
  return attempt([&] {
    if (driver().load_error) throw std::runtime_error("the simulator was told to fail this load");
    std::ostringstream contents;
    if (!(contents << std::ifstream(path, std::ios::binary).rdbuf()))
      throw std::runtime_error(std::string("Failure opening file: ") + path);
    *out = new Program(Program::load({contents.str()}, path));
  });
}

int migraphx_program_get_parameter_shapes(NamedShapes** out, Program* program) {
  *out = new NamedShapes;
  for (const Value* value : program->parameters()) (*out)->emplace(value->name, value->type);
  return 0;
}
int migraphx_program_parameter_shapes_size(size_t* out, NamedShapes* shapes) {
  return give(out, shapes->size());
}
int migraphx_program_parameter_shapes_names(const char** out, NamedShapes* shapes) {
  for (auto& [name, shape] : *shapes) *out++ = name.c_str();
  return 0;
}
int migraphx_program_parameter_shapes_get(Shape** out, NamedShapes* shapes, const char* name) {
  return attempt([&] { *out = &shapes->at(name); });
}
int migraphx_program_get_output_shapes(ShapeList** out, Program* program) {
  return attempt([&] {
    const Graph& graph = program->graph();
    *out = new ShapeList;
    for (int output : graph.outputs) (*out)->push_back(graph.values[output].type);
  });
}
int migraphx_shapes_size(size_t* out, ShapeList* shapes) { return give(out, shapes->size()); }
int migraphx_shapes_get(Shape** out, ShapeList* shapes, size_t index) {
  return attempt([&] { *out = &shapes->at(index); });
}

int migraphx_shape_create(Shape** out, int type, const long* lengths, size_t rank) {
  return attempt([&] { *out = new Shape({kElements.at(type), Lengths(lengths, lengths + rank)}); });
}
int migraphx_shape_create_scalar(Shape** out, int type) {
  return migraphx_shape_create(out, type, nullptr, 0);
}
int migraphx_shape_lengths(long** out, size_t* rank, Shape* shape) {
  return give(out, shape->lengths.data()), give(rank, shape->lengths.size());
}
int migraphx_shape_strides(long** out, size_t* rank, Shape* shape) {
  return give(out, shape->strides.data()), give(rank, shape->strides.size());
}
int migraphx_shape_bytes(size_t* out, Shape* shape) {
  return attempt([&] { *out = shape->type.bytes(); });
}
int migraphx_shape_type(int* out, Shape* shape) {
  auto found = std::find(kElements.begin(), kElements.end(), shape->type.element);
  return give(out, found - kElements.begin());
}

int migraphx_program_parameters_create(NamedArguments** out) {
  return give(out, new NamedArguments);
}
int migraphx_program_parameters_add(NamedArguments* all, const char* name, Argument* argument) {
  return all->insert_or_assign(name, *argument), 0;
}
int migraphx_argument_create(Argument** out, Shape* shape, void* data) {
  return give(out, new Argument{*shape, data});
}
int migraphx_argument_shape(Shape** out, Argument* argument) { return give(out, &argument->shape); }
int migraphx_argument_buffer(void** out, Argument* argument) { return give(out, argument->data); }
int migraphx_arguments_size(size_t* out, ArgumentList* all) { return give(out, all->size()); }
int migraphx_arguments_get(Argument** out, ArgumentList* all, size_t index) {
  return attempt([&] { *out = &all->at(index); });
}
}
