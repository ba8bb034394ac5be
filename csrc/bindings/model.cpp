// Reads a model's files where Python would be too slow.
#include <fcntl.h>
#include <unistd.h>

#include <system_error>
#include <thread>

#include "../model/digest.h"
#include "bindings.h"

namespace ortrocm {
namespace {

// Takes the digests of files on a thread of its own. ONNX Runtime holds the GIL while it loads a
// model, so a Python thread could not work meanwhile.
class Digests {
 public:
  explicit Digests(std::vector<std::string> paths) : job_(std::make_shared<Job>()) {
    auto work = [job = job_, paths = std::move(paths)] {
      for (const std::string& path : paths) {
        int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
        job->digests.push_back(model::digest_of_file(file));
        if (file >= 0) close(file);
      }
    };
    try {
      thread_ = std::thread(work);
    } catch (const std::system_error&) {  // the process may have no more threads
      work();
    }
  }

  ~Digests() {
    if (thread_.joinable()) thread_.detach();
  }

  std::vector<std::optional<uint64_t>> result() {
    if (thread_.joinable()) thread_.join();
    return job_->digests;
  }

 private:
  struct Job {
    std::vector<std::optional<uint64_t>> digests;
  };

  std::shared_ptr<Job> job_;
  std::thread thread_;
};

// The number, start and end of a protobuf message's length-delimited fields, of those whose bit is
// set in `wanted`. A tree ensemble has a field for each of its numbers, so there can be millions.
py::list delimited_fields(const py::buffer& buffer, size_t position, size_t end, uint64_t wanted) {
  py::buffer_info view = buffer.request();
  const auto* bytes = static_cast<const uint8_t*>(view.ptr);
  if (end > size_t(view.size)) throw py::value_error("a message runs past the end of its buffer");
  auto skip = [&](uint64_t size) {
    if (size > end - position) throw py::value_error("a field runs past the end of its message");
    return std::exchange(position, position + size);
  };
  auto varint = [&] {
    uint64_t value = 0;
    for (int shift = 0; shift < 70; shift += 7) {
      uint8_t byte = bytes[skip(1)];
      value |= uint64_t{byte & 127u} << shift;
      if (byte < 128) return value;
    }
    throw py::value_error("a number is longer than ten bytes");
  };
  py::list fields;
  while (position < end) {
    uint64_t key = varint(), number = key >> 3, wire_type = key & 7;
    if (wire_type == 0) {
      varint();
    } else if (wire_type == 1 || wire_type == 5) {
      skip(wire_type == 1 ? 8 : 4);
    } else if (wire_type != 2) {
      throw py::value_error("a field has an unknown wire type");
    } else if (size_t start = skip(varint()); wanted >> std::min<uint64_t>(number, 63) & 1) {
      fields.append(py::make_tuple(number, start, position));
    }
  }
  return fields;
}

}  // namespace

void bind_model_files(py::module_& module) {
  py::class_<Digests>(module, "Digests")
      .def(py::init<std::vector<std::string>>())
      .def("result", &Digests::result, WithoutGil());
  module.def("delimited_fields", delimited_fields);
}

}  // namespace ortrocm
