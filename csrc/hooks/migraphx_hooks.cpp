#include "migraphx_hooks.h"

#include <algorithm>
#include <cstdarg>
#include <thread>
#include <unordered_map>

#include "../compiler/turn.h"
#include "../memory/lock.h"
#include "current_call.h"
#include "loaded_library.h"

namespace ortrocm::hooks::migraphx {
namespace {

using memory::Lock, memory::Step;

// A function of MIGraphX, less the prefix of its name. Its address is set before it is hooked.
struct Function {
  const char* name;
  void* address = nullptr;

  std::string symbol() const { return std::string("migraphx_") + name; }

  template <class... Arguments>
  int operator()(Arguments... arguments) const {
    return address ? reinterpret_cast<int (*)(Arguments...)>(address)(arguments...) : kFailure;
  }
};

// MIGraphX's own function behind each hook.
template <auto hook>
Function behind{};

Function create_file_options{"file_options_create"}, destroy_file_options{"file_options_destroy"};
Function create_program{"program_create"};
Adviser adviser = nullptr;
hip_api::GetDevice* get_device = nullptr;

// memory::mutex guards both maps. Only the thread that has a handle uses what it stands for.
auto& recorded = *new std::unordered_map<const void*, Options>;
auto& tokens = *new std::unordered_map<const void*, std::unique_ptr<Program>>;

template <class Change>
int record(int status, const void* object, Change change) {
  Lock lock;
  if (auto found = recorded.find(object); status == kSuccess && found != recorded.end())
    change(found->second);
  return status;
}

Options options_of(const void* object, Request& request) {
  Lock lock;
  auto found = recorded.find(object);
  request.complete &= found != recorded.end();
  return found == recorded.end() ? Options() : found->second;
}

Program* program_of(const void* handle) {
  Lock lock;
  auto found = tokens.find(handle);
  return found == tokens.end() ? nullptr : found->second.get();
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

// A template's `Id` only tells apart hooks that are otherwise alike.

template <int Id>
int create_options(void** out) {
  int status = behind<create_options<Id>>(out);
  Lock lock;
  if (status == kSuccess) recorded[*out] = {};
  return status;
}

int create_target(void** out, const char* name) {
  int status = behind<create_target>(out, name);
  Lock lock;
  if (status == kSuccess) recorded[*out] = {{{"target", name}}, {}, {}};
  return status;
}

template <int Id>
int destroy_object(void* object) {
  Lock lock;
  recorded.erase(object);
  return lock.released([&] { return behind<destroy_object<Id>>(object); });
}

template <int Id, class Number>
int set_number(void* object, Number value) {
  const Function& real = behind<set_number<Id, Number>>;
  return record(real(object, value), object,
                [&](Options& options) { options.settings[real.name] = std::to_string(value); });
}

int set_shape(void* object, const char* name, size_t* lengths, size_t rank) {
  return record(behind<set_shape>(object, name, lengths, rank), object,
                [&](Options& options) { options.shapes[name].assign(lengths, lengths + rank); });
}

int set_folder(void* object, const char* folder) {
  return record(behind<set_folder>(object, folder), object,
                [&](Options& options) { options.folder = folder; });
}

// It takes JSON in the manner of printf, and each call adds to the last.
int set_backend_options(void* object, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  char* json = nullptr;
  int size = format ? vasprintf(&json, format, arguments) : -1;
  va_end(arguments);
  if (size < 0) return kFailure;
  std::unique_ptr<char, void (*)(void*)> owner(json, free);
  auto* real =
      reinterpret_cast<decltype(&set_backend_options)>(behind<set_backend_options>.address);
  return record(real(object, "%s", json), object, [&](Options& options) {
    std::string& lines = options.settings["backend"];
    lines += lines.empty() ? json : "\n" + std::string(json);
  });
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

// Gives new options for parsing all that was set on the provider's.
int restore(void* options, const Options& recorded) {
  int status = kSuccess;
  for (const auto& [name, lengths] : recorded.shapes)
    status |= behind<set_shape>(options, name.c_str(), lengths.data(), lengths.size());
  if (!recorded.folder.empty()) status |= behind<set_folder>(options, recorded.folder.c_str());
  for (const Function* setter : {&behind<set_number<0, size_t>>, &behind<set_number<0, int64_t>>,
                                 &behind<set_number<1, int64_t>>})
    if (auto found = recorded.settings.find(setter->name); found != recorded.settings.end())
      status |= (*setter)(options, strtoull(found->second.c_str(), nullptr, 10));
  return status;
}

// Takes the steps that have been put off.
int parse_now(Program& program) {
  if (program.real || !program.source) return kSuccess;
  const Source& later = *program.source;
  void *options = nullptr, *parsed = nullptr;
  if (int status = behind<create_options<0>>(&options)) return status;
  int status = restore(options, later.options);
  if (!status) status = behind<parse>(&parsed, later.content.data(), later.content.size(), options);
  behind<destroy_object<1>>(options);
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

struct Hook {
  Function& real;
  void* replacement;  // null for a function that only we call
};

template <auto replacement>
Hook hook(const char* name) {
  behind<replacement>.name = name;
  return {behind<replacement>, reinterpret_cast<void*>(replacement)};
}

template <memory::Step step, auto replacement, class... Arguments>
void* recording(int (*)(Arguments...)) {
  return reinterpret_cast<void*>(
      +[](Arguments... arguments) { return record_failure(replacement(arguments...), step); });
}

// A hook whose failures are recorded on the model, as those of this step.
template <memory::Step step, auto replacement>
Hook hook(const char* name) {
  return {hook<replacement>(name).real, recording<step, replacement>(replacement)};
}

const std::vector<Hook>& all_hooks() {
  static const auto& all = *new std::vector<Hook>{
      {create_file_options, nullptr},
      {destroy_file_options, nullptr},
      {create_program, nullptr},
      hook<create_target>("target_create"),
      hook<create_options<0>>("onnx_options_create"),
      hook<create_options<1>>("compile_options_create"),
      hook<destroy_object<0>>("target_destroy"),
      hook<destroy_object<1>>("onnx_options_destroy"),
      hook<destroy_object<2>>("compile_options_destroy"),
      hook<set_shape>("onnx_options_set_input_parameter_shape"),
      hook<set_folder>("onnx_options_set_external_data_path"),
      hook<set_number<0, size_t>>("onnx_options_set_default_dim_value"),
      hook<set_number<0, int64_t>>("onnx_options_set_default_loop_iterations"),
      hook<set_number<1, int64_t>>("onnx_options_set_limit_loop_iterations"),
      hook<set_number<0, bool>>("compile_options_set_offload_copy"),
      hook<set_number<1, bool>>("compile_options_set_fast_math"),
      hook<set_number<2, bool>>("compile_options_set_exhaustive_tune_flag"),
      hook<set_number<0, int8_t>>("compile_options_set_compile_mode"),
      hook<set_backend_options>("compile_options_set_advance_backend_options"),
      hook<destroy_program>("program_destroy"),
      hook<parameter_shapes>("program_get_parameter_shapes"),
      hook<use_program<0>>("program_get_output_shapes"),
      hook<Step::kRun, use_program<0, void*>>("program_run"),
      hook<Step::kRun, use_program<0, void*, void*, const char*>>("program_run_async"),
      hook<Step::kCompile, quantize<0>>("quantize_fp16"),
      hook<Step::kCompile, quantize<1>>("quantize_bf16"),
      hook<Step::kCompile, quantize<0, void*, void*>>("quantize_int8"),
      hook<Step::kCompile, quantize<1, void*, void*>>("quantize_fp8"),
      hook<load_file>("load"),
      hook<save_file>("save"),
      hook<compile>("program_compile"),
      hook<Step::kCompile, parse>("parse_onnx_buffer"),
  };
  return all;
}

}  // namespace

int Request::load(const std::string& path) {
  auto load_into = [&](std::shared_ptr<void>& real) {
    void* loaded = nullptr;
    int result = with_file_options(
        [&](void* options) { return behind<load_file>(&loaded, path.c_str(), options); });
    if (result == kSuccess) real = owning(loaded);
    return result;
  };
  if (!weights) return load_into(program.real);
  // Once a load has shown what the program uploads, a second one can share that.
  for (bool may_share = true, has_loaded_twice = false;;) {
    std::shared_ptr<void> real;
    UploadWatch watch(weights, may_share ? uploads : Uploads());
    int result = load_into(real);
    if (watch.has_mispredicted() && !call.refusal) {
      may_share = false;
      continue;
    }
    if (result != kSuccess || watch.has_mispredicted()) return kFailure;
    auto outcome = watch.finish();
    bool was_known = std::exchange(uploads, outcome.uploads) == outcome.uploads;
    if (may_share && !was_known && !std::exchange(has_loaded_twice, true) &&
        outcome.duplicated >= memory::kPage)
      continue;
    program.real = real;
    return kSuccess;
  }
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
