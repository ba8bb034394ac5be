#include "migraphx_hooks.h"

#include <algorithm>
#include <thread>
#include <unordered_map>

#include "../compiler/turn.h"
#include "../memory/lock.h"
#include "current_call.h"
#include "loaded_library.h"

namespace ortrocm::hooks::migraphx {
namespace {

using memory::Lock, memory::Step;

Function create_file_options{"file_options_create"}, destroy_file_options{"file_options_destroy"};
Function create_program{"program_create"};
Adviser adviser = nullptr;
hip_api::GetDevice* get_device = nullptr;

// memory::mutex guards it. Only the thread that has a handle uses what it stands for.
auto& tokens = *new std::unordered_map<const void*, std::unique_ptr<Program>>;

Program* program_of(const void* handle) {
  Lock lock;
  auto found = tokens.find(handle);
  return found == tokens.end() ? nullptr : found->second.get();
}

Options options_of(const void* object, Request& request) {
  auto options = recorded_options(object);
  request.complete &= options.has_value();
  return options.value_or(Options());
}

template <class Work>
int in_turn(Work work) {
  compiler::Turn turn;
  while (!(turn = compiler::take_turn())) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  return work();
}

Request new_request(Request::Kind kind) {
  int device = -1;
  get_device(&device);
  return {kind, *current_call, device};
}

int destroy_program(void* handle) {
  Lock lock;
  auto token = tokens.extract(handle);
  lock.unlock();
  return token ? kSuccess : behind<destroy_program>(handle);
}

std::shared_ptr<void> owning(void* program) {
  return {program, [](void* own) { behind<destroy_program>(own); }};
}

int parse_now(Program& program);

int parse(void** out, const char* data, size_t size, void* options) {
  if (!current_call) return behind<parse>(out, data, size, options);
  Request request = new_request(Request::kParse);
  request.content = {data, size};
  request.options = options_of(options, request);
  adviser(request);
  if (!request.program.ticket) return behind<parse>(out, data, size, options);

  auto program = std::make_unique<Program>(std::move(request.program));
  if (!program->real) {
    auto& later = *(program->source = std::make_shared<Source>());
    bool is_temporary = current_call->kind == memory::Call::kLoad;
    later.content = is_temporary ? std::string_view(later.copy = request.content) : request.content;
    later.options = request.options;
    if (int status = program->parses_at_once ? parse_now(*program) : kSuccess) return status;
  }
  *out = program.get();
  Lock lock;
  tokens[*out] = std::move(program);
  return kSuccess;
}

// Takes the steps that have been put off.
int parse_now(Program& program) {
  if (program.real || !program.source) return kSuccess;
  const Source& later = *program.source;
  void* parsed = nullptr;
  int status = with_onnx_options(later.options, [&](void* options) {
    return behind<parse>(&parsed, later.content.data(), later.content.size(), options);
  });
  if (status) return status;
  auto real = owning(parsed);
  for (const auto& quantise : later.quantisations)
    if ((status = quantise(parsed))) return status;
  program.real = real;
  return kSuccess;
}

// Calls the function with MIGraphX's own handle for the provider's.
template <class Use>
int with_real(void* handle, Use use) {
  Program* program = program_of(handle);
  if (int status = program ? record_failure(parse_now(*program), Step::kCompile) : kSuccess)
    return status;
  return use(program ? program->real.get() : handle);
}

// A template's `Id` only tells apart hooks that are otherwise alike.
// The steps that take further arguments calibrate, for which MIGraphX compiles and runs a program.
template <int Id, class... Rest>
int quantize(void* handle, Rest... rest) {
  const Function& real = behind<quantize<Id, Rest...>>;
  Program* program = program_of(handle);
  if (program) program->steps.push_back(real.name);
  if (program && program->compiled_by) return kSuccess;
  auto apply = [&](void* parsed) { return real(parsed, rest...); };
  if constexpr (sizeof...(Rest) > 0) return in_turn([&] { return with_real(handle, apply); });
  if (!program || program->real) return with_real(handle, apply);
  program->source->quantisations.push_back(real);
  return kSuccess;
}

int compile(void* handle, void* target, void* options) {
  auto compile_real = [=](void* real) { return behind<compile>(real, target, options); };
  if (!current_call) return in_turn([&] { return with_real(handle, compile_real); });
  current_call->changed_program = true;
  current_call->program = std::make_shared<uint64_t>();
  Request request = new_request(Request::kCompile);
  Program* program = program_of(handle);
  if (program) program->uncalibrated = false, request.program = *program;
  if (request.program.source) request.content = request.program.source->content;
  for (void* object : {target, options})
    for (const auto& [name, value] : options_of(object, request).settings)
      request.program.steps.push_back(name + "=" + value);

  // A provider takes the same steps all through a session, which is why the adviser could choose a
  // kept program before they were known. Should that ever be untrue, the answer is an error.
  if (const auto& steps = request.program.compiled_by) {
    if (request.complete && *steps == request.program.steps) return kSuccess;
    fputs("ortrocm: the provider has changed its compile options within a session\n", stderr);
    return record_failure(kFailure, Step::kCompile);
  }
  request.compile = [&] {
    if (int status = parse_now(request.program)) return status;
    std::optional<UploadWatch> watch;
    if (request.weights) watch.emplace(request.weights, Uploads());
    int status = compile_real(program ? request.program.real.get() : handle);
    if (watch && status == kSuccess) request.uploads = watch->finish().uploads;
    return status;
  };
  adviser(request);
  int status = request.status ? *request.status : in_turn(request.compile);
  if (program && (program->real = request.program.real)) program->source = nullptr;
  return request.abandoned ? status : record_failure(status, Step::kCompile);
}

template <int Id, class... Rest>
int use_program(void* out, void* handle, Rest... rest) {
  return with_real(
      handle, [&](void* real) { return behind<use_program<Id, Rest...>>(out, real, rest...); });
}

// AMD's plugin asks between parsing and compiling, and uses the answer only to calibrate
// (NodeComputeInfo::Compute, at a2ea3b2). Where it will not, an empty program's answer does.
int parameter_shapes(void* out, void* handle) {
  auto ask = [&](void* real) { return behind<parameter_shapes>(out, real); };
  Program* program = program_of(handle);
  void* empty = nullptr;
  if (program && !program->real && program->uncalibrated && create_program(&empty) == kSuccess)
    return ask(owning(empty).get());
  return with_real(handle, ask);
}

bool is_allowed(Request::Kind kind) {
  if (!current_call) return true;
  Request request = new_request(kind);
  adviser(request);
  return request.allowed;
}

// Both providers compile when their cache's file does not load.
int load_file(void** out, const char* path, void* options) {
  return is_allowed(Request::kLoad) ? behind<load_file>(out, path, options) : kFailure;
}

int save_file(void* handle, const char* path, void* options) {
  if (!is_allowed(Request::kSave)) return kSuccess;
  return with_real(handle, [&](void* real) { return behind<save_file>(real, path, options); });
}

template <class Work>
int with_file_options(Work work) {
  void* options = nullptr;
  if (int status = create_file_options(&options)) return status;
  int status = work(options);
  destroy_file_options(options);
  return status;
}

template <memory::Step step, auto replacement, class... Arguments>
void* recording(int (*)(Arguments...)) {
  return reinterpret_cast<void*>(
      +[](Arguments... arguments) { return record_failure(replacement(arguments...), step); });
}

// A hook whose failures are recorded on the model, as those of this step.
template <memory::Step step, auto replacement>
Hook recording_hook(const char* name) {
  return {hook<replacement>(name).real, recording<step, replacement>(replacement)};
}

std::vector<Hook> program_hooks() {
  return {
      {create_file_options, nullptr},
      {destroy_file_options, nullptr},
      {create_program, nullptr},
      hook<destroy_program>("program_destroy"),
      hook<parameter_shapes>("program_get_parameter_shapes"),
      hook<use_program<0>>("program_get_output_shapes"),
      recording_hook<Step::kRun, use_program<0, void*>>("program_run"),
      recording_hook<Step::kRun, use_program<0, void*, void*, const char*>>("program_run_async"),
      recording_hook<Step::kCompile, quantize<0>>("quantize_fp16"),
      recording_hook<Step::kCompile, quantize<1>>("quantize_bf16"),
      recording_hook<Step::kCompile, quantize<0, void*, void*>>("quantize_int8"),
      recording_hook<Step::kCompile, quantize<1, void*, void*>>("quantize_fp8"),
      hook<load_file>("load"),
      hook<save_file>("save"),
      hook<compile>("program_compile"),
      recording_hook<Step::kCompile, parse>("parse_onnx_buffer"),
  };
}

const std::vector<Hook>& all_hooks() {
  static const auto& all = *[] {
    auto* hooks = new std::vector<Hook>(program_hooks());
    for (const Hook& each : option_hooks()) hooks->push_back(each);
    return hooks;
  }();
  return all;
}

}  // namespace

int Request::load(const std::string& path) {
  if (this->status == kSuccess) {
    // If it was parsed ahead of its compile, the token holds it too, and `source` may lack steps.
    if (program.real.use_count() > 1 || !program.source) return kSuccess;
    program.real = nullptr;
    this->status.reset();
  }
  int status = kSuccess;
  auto load_once = [&] {
    void* loaded = nullptr;
    status = with_file_options(
        [&](void* options) { return behind<load_file>(&loaded, path.c_str(), options); });
    return status == kSuccess ? owning(loaded) : nullptr;
  };
  auto real = weights ? load_sharing(weights, uploads, call, load_once) : load_once();
  if (!real) return weights ? kFailure : status;
  program.real = real;
  return kSuccess;
}

int Request::save(const std::string& path) const {
  return with_file_options(
      [&](void* options) { return behind<save_file>(program.real.get(), path.c_str(), options); });
}

std::vector<std::string> install(const std::string& path, const Hip& hip, Adviser new_adviser) {
  if (!adviser) adviser = new_adviser, get_device = hip.functions().get_device;
  LoadedLibrary library = LoadedLibrary::at(path);
  std::vector<std::string> missed = library.imports("migraphx_");
  for (auto [real, replacement] : all_hooks()) {
    std::string symbol = real.symbol();
    if (!real.address) real.address = library.definition_of(symbol.c_str());
    if (!replacement || !real.address) continue;
    library.redirect(symbol.c_str(), real.address, replacement);
    if (library.target_of(symbol.c_str()) == replacement)
      missed.erase(std::remove(missed.begin(), missed.end(), symbol), missed.end());
  }
  return missed;
}

}  // namespace ortrocm::hooks::migraphx
