#include "migraphx_options.h"

#include <cstdarg>
#include <memory>
#include <unordered_map>

#include "../memory/lock.h"

namespace ortrocm::hooks::migraphx {
namespace {

using memory::Lock;

auto& recorded = *new std::unordered_map<const void*, Options>;  // memory::mutex guards it.

template <class Change>
int record(int status, const void* object, Change change) {
  Lock lock;
  if (auto found = recorded.find(object); status == kSuccess && found != recorded.end())
    change(found->second);
  return status;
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

}  // namespace

std::optional<Options> recorded_options(const void* object) {
  Lock lock;
  auto found = recorded.find(object);
  return found == recorded.end() ? std::nullopt : std::optional(found->second);
}

int with_onnx_options(const Options& recorded, const std::function<int(void*)>& parse) {
  void* options = nullptr;
  if (int status = behind<create_options<0>>(&options)) return status;
  int status = restore(options, recorded);
  if (status == kSuccess) status = parse(options);
  behind<destroy_object<1>>(options);
  return status;
}

std::vector<Hook> option_hooks() {
  return {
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
  };
}

}  // namespace ortrocm::hooks::migraphx
