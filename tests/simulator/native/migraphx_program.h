// A program of the stand-in MIGraphX: compiling it, running it, and keeping it in a file.
#pragma once

#include <dlfcn.h>

#include <cstdio>
#include <mutex>

#include "migraphx_faults.h"
#include "migraphx_gpu.h"
#include "migraphx_graph.h"
#include "state.h"

// As in MIGraphX, the GPU target is a library of its own, opened when it is first asked for.
static const GpuTarget& target() {
  static void* library = dlopen("libmigraphx_gpu.so", RTLD_LAZY);
  return *static_cast<const GpuTarget*>(dlsym(library, "gpu_target"));
}

// A copy shares its memory with the original.
class Program {
 public:
  using Buffers = std::map<std::string, void*>;  // by the parameter's name

  Program() = default;
  explicit Program(Source source) : graph_(std::make_shared<Graph>(std::move(source))) {}

  const Graph& graph() const {
    operators::require(graph_ != nullptr, "the program is empty");
    return *graph_;
  }

  // Only a compiled program takes its outputs' buffers as parameters.
  std::vector<const Value*> parameters() const {
    std::vector<const Value*> found;
    if (!graph_) return found;
    for (int input : graph_->inputs) found.push_back(&graph_->values[input]);
    if (memory_)
      for (int output : graph_->outputs) found.push_back(&graph_->values[output]);
    return found;
  }

  // Every result is then rounded to this many bits of mantissa.
  void quantize(int bits) { mantissa_ = bits; }

  void compile() {
    ++driver().compiles;
    wait_while_there("SIMULATED_COMPILE_WAITS_FOR");
    faults::while_compiling(graph());
    take_memory();
    wait_while_there("SIMULATED_COMPILED_WAITS_FOR");
  }

  void run(const Buffers& buffers, void* stream) const {
    operators::require(memory_ != nullptr, "the program is not compiled");
    faults::before_running(*graph_);
    take_blas_handle();
    std::vector<float*> addresses;
    for (size_t i = 0; i < graph_->values.size(); ++i)
      addresses.push_back(static_cast<float*>(address_of(i, buffers)));
    if (!graph_->not_computed.empty() && !driver().skip_arithmetic) warn_once();
    target().run(stream, [addresses, graph = graph_, mantissa = mantissa_] {
      execute(*graph, addresses, mantissa);
    });
  }

  std::string save() const {
    const Source& source = graph().source;
    std::string file = encode_field(kModel, source.model);
    for (auto& [name, data] : source.external_data) file += encode_entry(kExternal, name, data);
    for (auto& [name, lengths] : source.input_lengths) {
      std::string packed;
      for (long length : lengths) packed += encode_varint(length);
      file += encode_entry(kInput, name, packed);
    }
    file += encode_field(kMantissa, encode_varint(mantissa_));
    return file + encode_field(kCompiled, encode_varint(memory_ != nullptr));
  }

  // A compiled program takes its memory as it is loaded, on the current device.
  static Program load(Message file, const char* path) {
    operators::require(!file.all(kCompiled).empty(), "the file is not a whole program");
    Source source;
    source.model = file[kModel].text();
    for (Message entry : file.all(kExternal))
      source.external_data[entry[1].text()] = entry[2].text();
    for (Message entry : file.all(kInput))
      source.input_lengths[entry[1].text()] = entry.integers(2);
    Program program(std::move(source));
    program.mantissa_ = file.integer(kMantissa);
    count_load(path);
    if (file.integer(kCompiled)) program.take_memory();
    return program;
  }

 private:
  enum { kModel = 1, kExternal, kInput, kMantissa, kCompiled };  // the fields of a saved program
  static constexpr int kFloatMantissa = 23;

  struct Memory {
    std::shared_ptr<void> scratch, blas_handle;
    std::map<int, std::shared_ptr<void>> weights;
    std::mutex blas_mutex;
  };

  // A real compile takes minutes. This one lasts while a test keeps the variable's file in place.
  static void wait_while_there(const char* variable) {
    if (const char* file = getenv(variable))
      while (access(file, F_OK) == 0) usleep(1000);
  }

  static std::string encode_entry(int field, const std::string& name, const std::string& value) {
    return encode_field(field, encode_field(1, name) + encode_field(2, value));
  }

  // One allocation for the scratch, a byte larger than it needs, and one for each weight.
  void take_memory() {
    auto memory = std::make_shared<Memory>();
    if (graph().scratch_size) memory->scratch = target().allocate(graph_->scratch_size + 1);
    for (size_t i = 0; i < graph_->values.size(); ++i)
      if (const Value& value = graph_->values[i]; value.place == Value::kWeight)
        memory->weights[i] = target().upload(value.data);
    memory_ = memory;
  }

  // MIGraphX 7.1.1 makes a program's rocBLAS handle when the program first multiplies matrices.
  void take_blas_handle() const {
    const auto& names = graph_->operator_names;
    std::lock_guard<std::mutex> lock(memory_->blas_mutex);
    if (!memory_->blas_handle && (names.count("MatMul") || names.count("Gemm")))
      memory_->blas_handle = target().create_blas_handle();
  }

  void* address_of(int index, const Buffers& buffers) const {
    const Value& value = graph_->values[index];
    if (value.place == Value::kParameter) return buffers.at(value.name);
    if (value.place == Value::kWeight) return memory_->weights.at(index).get();
    return static_cast<char*>(memory_->scratch.get()) + value.offset;
  }

  void warn_once() const {
    static std::once_flag once;
    std::call_once(once, [&] {
      fprintf(stderr, "The stand-in MIGraphX cannot compute %s, so its outputs are NaN.\n",
              graph_->not_computed.c_str());
    });
  }

  static void execute(const Graph& graph, const std::vector<float*>& addresses, int mantissa) {
    if (!graph.not_computed.empty())
      for (int output : graph.outputs)
        memset(addresses[output], 0xff, graph.values[output].type.bytes());
    for (const Step& step : graph.steps) {
      Operands operands;
      for (int operand : step.operands) operands.push_back(addresses[operand]);
      step.compute(operands, addresses[step.result]);
      faults::after_step(step, graph.values[step.result], addresses[step.result]);
      const TensorType& type = graph.values[step.result].type;
      if (mantissa < kFloatMantissa && type.element == TensorType::kFloat)
        round_all(addresses[step.result], element_count(type.lengths), mantissa);
    }
  }

  static void round_all(float* numbers, long count, int mantissa) {
    std::transform(numbers, numbers + count, numbers, [=](float number) {
      int exponent = 0;
      float digits = std::ldexp(std::frexp(number, &exponent), mantissa + 1);
      return std::ldexp(std::nearbyint(digits), exponent - mantissa - 1);
    });
  }

  std::shared_ptr<const Graph> graph_;
  std::shared_ptr<Memory> memory_;
  int mantissa_ = kFloatMantissa;
};
