// Takes a session's log away from stderr, which ONNX Runtime's Python module cannot do.
#include <mutex>

#include "../memory/ort_api.h"
#include "bindings.h"

namespace ortrocm {
namespace {

using LoggingFunction = void(void* self, int severity, const char* category, const char* id,
                             const char* location, const char* message);
constexpr ort_api::Function<ort_api::Status*(ort_api::SessionOptions*, LoggingFunction*, void*),
                            266>
    kSetUserLoggingFunction;

// Keeps the messages that contain `wanted`. It must outlive each session made with the options.
class SessionLog {
 public:
  SessionLog(py::handle options, std::string wanted) : wanted_(std::move(wanted)) {
    // ort/c_api.py has checked that the C++ object is found there.
    auto* native = *reinterpret_cast<ort_api::SessionOptions**>(options.ptr() + 1);
    ort_api::check(call(kSetUserLoggingFunction, native, &SessionLog::write, this));
  }

  std::vector<std::string> messages() {
    std::lock_guard lock(mutex_);
    return messages_;
  }

 private:
  static void write(void* data, int, const char*, const char*, const char*, const char* message) {
    auto& self = *static_cast<SessionLog*>(data);
    if (std::string_view(message).find(self.wanted_) == std::string_view::npos) return;
    std::lock_guard lock(self.mutex_);
    self.messages_.emplace_back(message);
  }

  const std::string wanted_;
  std::mutex mutex_;
  std::vector<std::string> messages_;
};

}  // namespace

void bind_session_log(py::module_& module) {
  py::class_<SessionLog>(module, "SessionLog")
      .def(py::init<py::handle, std::string>())
      .def("messages", &SessionLog::messages);
}

}  // namespace ortrocm
