// ortrocm-compiler: has MIGraphX compile one program, on behalf of the process that started it.
// It links to no part of ROCm, and loads the very libraries that its parent names.
#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstring>
#include <iostream>
#include <mutex>
#include <set>
#include <sstream>
#include <vector>

#include "guard.h"
#include "parent.h"

namespace ortrocm::compiler {
namespace {

// MIGraphX's C API returns one status for every failure, and prints the reason to std::cerr after a
// heading (try_ in src/api/api.cpp). This passes everything on to stderr, and keeps that reason.
class Reasons : public std::streambuf {
 public:
  std::string last() {
    std::lock_guard lock(mutex_);
    return reason_;
  }

 private:
  std::streamsize xsputn(const char* bytes, std::streamsize size) override {
    std::string_view text(bytes, size);
    std::lock_guard lock(mutex_);
    if (reason_is_next_) reason_ = text;
    reason_is_next_ = text == ": Error: " || text == "MIGraphX Error: ";
    fwrite(bytes, 1, size, stderr);
    return size;
  }

  int overflow(int character) override {
    char text = character;
    if (character != EOF) xsputn(&text, 1);
    return 0;
  }

  std::mutex mutex_;
  std::string reason_;
  bool reason_is_next_ = false;
};

class Job {
 public:
  Job(char** begin, char** end) {
    for (char** word = begin; word != end; ++word)
      if (char* equals = strchr(*word, '='))
        words_.emplace_back(std::string(*word, equals), equals + 1);
  }

  // The names and values of the words whose names start so, in order.
  std::vector<std::pair<std::string, std::string>> all(const char* prefix) const {
    decltype(words_) found;
    for (const auto& word : words_)
      if (word.first.rfind(prefix, 0) == 0) found.push_back(word);
    return found;
  }

  std::string one(const char* name) const {
    auto found = all(name);
    if (found.empty()) finish(Message::kUnable, std::string("its job has no ") + name);
    return found.front().second;
  }

 private:
  std::vector<std::pair<std::string, std::string>> words_;
};

Reasons reasons;
void* migraphx = nullptr;

std::string file_name(const std::string& path) { return path.substr(path.rfind('/') + 1); }

std::set<std::string> loaded_files() {
  std::set<std::string> names;
  auto add = [](dl_phdr_info* library, size_t, void* found) {
    static_cast<decltype(names)*>(found)->insert(file_name(library->dlpi_name));
    return 0;
  };
  dl_iterate_phdr(add, &names);
  return names;
}

// A second copy of what this program has started with, such as libstdc++, would do harm.
void* load(const std::string& path) {
  static const auto at_start = loaded_files();
  std::string name = file_name(path);
  void* library = dlopen(at_start.count(name) ? name.c_str() : path.c_str(), RTLD_LAZY);
  if (!library) finish(Message::kUnable, dlerror());
  return library;
}

template <class Function>
Function* find(const std::string& name) {
  void* function = dlsym(migraphx, ("migraphx_" + name).c_str());
  if (!function) finish(Message::kUnable, "MIGraphX lacks " + name);
  return reinterpret_cast<Function*>(function);
}

template <class... Arguments>
bool succeeds(const std::string& name, Arguments... arguments) {
  return find<int(Arguments...)>(name)(arguments...) == 0;
}

// Such a failure is quick or is this process's own, so the parent tries for itself.
template <class... Arguments>
void call(const std::string& name, Arguments... arguments) {
  if (!succeeds(name, arguments...)) finish(Message::kUnable, name + " failed: " + reasons.last());
}

template <class... Arguments>
void* create(const char* name, Arguments... arguments) {
  void* object = nullptr;
  call(name, &object, arguments...);
  return object;
}

bool is_limited(int resource) {
  rlimit limit{};
  return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

// A limit on memory, threads or processes may leave room for one compiler and not for two. Without
// a limit on addresses, bad_alloc is an absurd request, as when MIGraphX has corrupted its memory.
bool is_shortage(const std::string& reason) {
  auto says = [&](const char* sign) { return reason.find(sign) != std::string::npos; };
  if (says("bad_alloc")) return is_limited(RLIMIT_AS) || is_limited(RLIMIT_DATA);
  return says("out of memory") || says("Cannot allocate") || says("temporarily unavail");
}

// The parent does not repeat a step that the model has made fail, since it may then crash.
template <class... Arguments>
void take_step(const std::string& name, Arguments... arguments) {
  if (!succeeds(name, arguments...))
    finish(is_shortage(reasons.last()) ? Message::kUnable : Message::kFailed, reasons.last());
}

// Each word names a setter. Their numbers have several types, which all travel in one register.
void set_numbers(void* options, const Job& job, const char* prefix) {
  for (const auto& [setter, number] : job.all(prefix))
    call(setter, options, number[0] == '-' ? uint64_t(std::stoll(number)) : std::stoull(number));
}

void* parse(const Job& job, int file) {
  void* options = create("onnx_options_create");
  set_numbers(options, job, "onnx_options_set_");
  for (const auto& [_, folder] : job.all("folder"))
    call("onnx_options_set_external_data_path", options, folder.c_str());
  for (const auto& [_, shape] : job.all("shape")) {  // Such a word is like "shape=8 128:input_ids".
    size_t colon = shape.find(':');
    std::istringstream text(shape.substr(0, colon));
    std::vector<size_t> lengths;
    for (size_t length; text >> length;) lengths.push_back(length);
    call("onnx_options_set_input_parameter_shape", options, shape.c_str() + colon + 1,
         lengths.data(), lengths.size());
  }
  size_t size = lseek(file, 0, SEEK_END);
  void* model = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (model == MAP_FAILED) finish(Message::kUnable, "it cannot map the model");
  // A path may lead elsewhere in this process, as one through /proc/self does.
  if (!job.all("reads_files").empty()) return create("parse_onnx_buffer", model, size, options);
  void* program = nullptr;
  take_step("parse_onnx_buffer", &program, model, size, options);
  return program;
}

void* compile_options(const Job& job) {
  void* options = create("compile_options_create");
  set_numbers(options, job, "compile_options_set_");
  for (const auto& [_, all_json] : job.all("backend")) {
    auto* add = find<int(void*, const char*, ...)>("compile_options_set_advance_backend_options");
    std::istringstream lines(all_json);
    for (std::string json; getline(lines, json);)
      if (add(options, "%s", json.c_str())) finish(Message::kUnable, reasons.last());
  }
  return options;
}

void work(int first, const Job& job) {
  for (const auto& [_, path] : job.all("hip_needs")) load(path);
  WantedGpu gpu{std::stoi(job.one("ordinal")), job.one("address"), job.one("arch")};
  start_gpu(load(job.one("hip_library")), gpu, std::stoull(job.one("total")));
  for (const auto& [_, path] : job.all("migraphx_needs")) load(path);
  migraphx = load(job.one("migraphx_library"));
  std::cerr.rdbuf(&reasons);
  void* target = create("target_create", job.one("target").c_str());
  void* options = compile_options(job);
  tell_started();

  void* program = parse(job, first + kModel);
  for (const auto& [quantize, _] : job.all("quantize_")) take_step(quantize, program);
  take_step("program_compile", program, target, options);
  std::string path = "/proc/self/fd/" + std::to_string(first + kProgram);
  call("save", program, path.c_str(), create("file_options_create"));
  finish(Message::kCompiled);
}

}  // namespace
}  // namespace ortrocm::compiler

int main(int count, char** arguments) {
  using namespace ortrocm::compiler;
  int first = count > 2 ? atoi(arguments[1]) : 0;
  if (first <= STDERR_FILENO || getsid(0) != getpid()) {
    std::cerr << "ortrocm starts this program by itself. You may want `ortrocm compile`.\n";
    return 2;
  }
  attach_to_parent(first);
  work(first, Job(arguments + 2, arguments + count));
}
