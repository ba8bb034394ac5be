// Stands before the real MIGraphX's C API, so that programs give answers although no kernel runs.
//
// Each program has a twin, parsed from the same model and compiled for "ref", MIGraphX's own CPU
// target. The GPU's program is compiled, saved, loaded and run as usual. Then the twin reads the
// same inputs, which the simulated GPU keeps in host memory, and fills the GPU program's outputs.
// With only one of FOR_GPU and FOR_CPU, the program is compiled for that target and has no twin.
// Compiles, loads and runs are counted in the driver's state, as the stand-in counts them.
//
// Functions that are not defined here resolve to the real library, which this one links to.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "../native/state.h"

namespace {

constexpr bool kTwinned = FOR_GPU && FOR_CPU;

using Handle = std::shared_ptr<void>;

// The real library has printed the reason for this status to stderr.
struct Failed {
  int status;
};

template <class... Arguments>
void call(const std::string& name, Arguments... arguments) {
  static void* library = dlopen(REAL_MIGRAPHX, RTLD_NOW);
  void* function = dlsym(library, ("migraphx_" + name).c_str());
  if (int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...))
    throw Failed{status};
}

template <class Result, class... Arguments>
Result get(const char* name, Arguments... arguments) {
  Result result{};
  call(name, &result, arguments...);
  return result;
}

template <class... Arguments>
Handle create(const char* kind, const char* name, Arguments... arguments) {
  return {get<void*>(name, arguments...),
          [kind](void* object) { call(kind + std::string("_destroy"), object); }};
}

void require(bool condition, const char* problem) {
  if (!condition) throw std::runtime_error(problem);
}

template <class Action>
int attempt(Action action) {
  constexpr int kUnknownError = 4;
  try {
    action();
    return 0;
  } catch (const Failed& failure) {
    return failure.status;
  } catch (const std::exception& error) {
    fprintf(stderr, "The simulator's twin of a MIGraphX program failed: %s\n", error.what());
    return kUnknownError;
  }
}

class Twins {
 public:
  Handle of(void* program) {
    std::lock_guard lock(mutex_);
    auto found = twins_.find(program);
    return found == twins_.end() ? nullptr : found->second;
  }

  void set(void* program, Handle twin) {
    std::lock_guard lock(mutex_);
    twins_.erase(program);
    if (twin) twins_[program] = twin;
  }

 private:
  std::mutex mutex_;
  std::map<void*, Handle> twins_;
};

// It is never destroyed, since providers destroy programs while the process exits.
Twins& twins = *new Twins;

// A saved program is the GPU's file, the twin's file, and then this.
struct Trailer {
  size_t gpu_size = 0;
  char mark[8] = "twinned";
};

// MIGraphX saves and loads only whole files, by their paths.
struct MemoryFile {
  int descriptor = memfd_create("program", MFD_CLOEXEC);
  std::string path = "/proc/self/fd/" + std::to_string(descriptor);

  ~MemoryFile() { close(descriptor); }

  void fill(std::istream& from, size_t size) {
    std::vector<char> bytes(size);
    from.read(bytes.data(), size);
    std::ofstream(path, std::ios::binary).write(bytes.data(), size);
  }
};

// An output of a run. Either target may lay it out transposed or broadcast.
class Output {
 public:
  Output(void* outputs, size_t index) {
    void* argument = get<void*>("arguments_get", outputs, index);
    void* shape = get<void*>("argument_shape", argument);
    data_ = get<char*>("argument_buffer", argument);
    type_ = get<int>("shape_type", shape);
    count_ = get<size_t>("shape_elements", shape);
    lengths_ = list("shape_lengths", shape);
    strides_ = list("shape_strides", shape);
    if (count_) element_size_ = get<size_t>("shape_bytes", shape) / (offset(count_ - 1) + 1);
  }

  void fill_from(const Output& other) {
    require(type_ == other.type_ && count_ == other.count_, "the targets' outputs differ in size");
    for (size_t i = 0; i < count_; ++i) memmove(element(i), other.element(i), element_size_);
  }

 private:
  static std::vector<size_t> list(const char* name, void* shape) {
    const size_t* first = nullptr;
    size_t rank = 0;
    call(name, &first, &rank, shape);
    return {first, first + rank};
  }

  size_t offset(size_t index) const {
    size_t sum = 0;
    for (size_t axis = lengths_.size(); axis-- > 0; index /= lengths_[axis])
      sum += index % lengths_[axis] * strides_[axis];
    return sum;
  }

  char* element(size_t index) const { return data_ + offset(index) * element_size_; }

  char* data_;
  int type_;
  size_t count_, element_size_ = 0;
  std::vector<size_t> lengths_, strides_;
};

template <class... Arguments>
void hip(const char* name, Arguments... arguments) {
  static void* library = dlopen("libamdhip64.so.7", RTLD_NOW);
  require(reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...) == 0, name);
}

void wait_for(void* stream) { hip("hipStreamSynchronize", stream); }

Gpu& current_gpu() {
  int ordinal = 0;
  char address[16] = "";
  hip("hipGetDevice", &ordinal);
  hip("hipDeviceGetPCIBusId", address, int(sizeof address), ordinal);
  for (Gpu& gpu : driver().gpus)
    if (strcmp(gpu.address, address) == 0) return gpu;
  throw std::runtime_error("HIP's device is not one of the host's");
}

int on_both(const char* name, void* program) {
  return attempt([&] {
    call(name, program);
    if (Handle twin = twins.of(program)) call(name, twin.get());
  });
}

int refuse_calibration() {
  return attempt([] { require(false, "it cannot be calibrated for int8 or fp8"); });
}

}  // namespace

extern "C" {

int migraphx_target_create(void** out, const char* name) {
  return attempt([&] { call("target_create", out, FOR_GPU ? name : "ref"); });
}

int migraphx_parse_onnx_buffer(void** out, const void* model, size_t size, void* options) {
  return attempt([&] {
    Handle twin = kTwinned ? create("program", "parse_onnx_buffer", model, size, options) : nullptr;
    call("parse_onnx_buffer", out, model, size, options);
    twins.set(*out, twin);
  });
}

int migraphx_program_assign_to(void* program, void* source) {
  return attempt([&] {
    call("program_assign_to", program, source);
    Handle twin = twins.of(source), copy = twin ? create("program", "program_create") : nullptr;
    if (twin) call("program_assign_to", copy.get(), twin.get());
    twins.set(program, copy);
  });
}

int migraphx_program_destroy(void* program) {
  twins.set(program, nullptr);
  return attempt([&] { call("program_destroy", program); });
}

int migraphx_quantize_fp16(void* program) { return on_both("quantize_fp16", program); }
int migraphx_quantize_bf16(void* program) { return on_both("quantize_bf16", program); }
int migraphx_quantize_int8(void*, void*, void*) { return refuse_calibration(); }
int migraphx_quantize_fp8(void*, void*, void*) { return refuse_calibration(); }

int migraphx_program_compile(void* program, void* target, void* options) {
  return attempt([&] {
    ++driver().compiles;
    call("program_compile", program, target, options);
    if (Handle twin = twins.of(program))
      call("program_compile", twin.get(), create("target", "target_create", "ref").get(), options);
  });
}

int migraphx_save(void* program, const char* path, void* options) {
  return attempt([&] {
    call("save", program, path, options);
    Handle twin = twins.of(program);
    if (!twin) return;
    MemoryFile saved;
    call("save", twin.get(), saved.path.c_str(), options);
    Trailer trailer{std::filesystem::file_size(path)};
    std::ofstream file(path, std::ios::binary | std::ios::app);
    file << std::ifstream(saved.path, std::ios::binary).rdbuf();
    file.write(reinterpret_cast<char*>(&trailer), sizeof trailer).flush();
    require(file.good(), "it could not be saved");
  });
}

int migraphx_load(void** out, const char* path, void* options) {
  return attempt([&] {
    count_load(path);
    if (!kTwinned) return call("load", out, path, options);
    std::ifstream file(path, std::ios::binary);
    Trailer trailer;
    size_t end = file.seekg(-long(sizeof trailer), std::ios::end).tellg();
    file.read(reinterpret_cast<char*>(&trailer), sizeof trailer).seekg(0);
    bool marked = file && memcmp(trailer.mark, Trailer{}.mark, sizeof trailer.mark) == 0;
    require(marked && trailer.gpu_size <= end, "the file is cut short, or was saved without one");
    MemoryFile for_gpu, for_cpu;
    for_gpu.fill(file, trailer.gpu_size);
    for_cpu.fill(file, end - trailer.gpu_size);
    Handle twin = create("program", "load", for_cpu.path.c_str(), options);
    call("load", out, for_gpu.path.c_str(), options);
    twins.set(*out, twin);
  });
}

int migraphx_program_run_async(void** out, void* program, void* parameters, void* stream,
                               const char* stream_type) {
  return attempt([&] {
    ++current_gpu().gemms;
    if (!FOR_GPU) return wait_for(stream), call("program_run", out, program, parameters);
    call("program_run_async", out, program, parameters, stream, stream_type);
    if (!kTwinned) return;
    wait_for(stream);
    Handle twin = twins.of(program);
    require(twin != nullptr, "there is none, since the program was made past the simulator");
    Handle answers = create("arguments", "program_run", twin.get(), parameters);
    for (size_t i = 0; i < get<size_t>("arguments_size", *out); ++i)
      Output(*out, i).fill_from(Output(answers.get(), i));
  });
}
}
