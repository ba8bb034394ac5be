#include "counter.h"

#include <fcntl.h>
#include <glob.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstring>
#include <memory>
#include <string_view>

#include "memory.h"

namespace ortrocm {
namespace {

[[noreturn]] void unreadable(const char* path, const char* reason) {
  throw Failure(std::string("cannot read ") + path + ": " + reason);
}

struct OpenFile {
  int descriptor;
  ~OpenFile() {
    if (descriptor >= 0) close(descriptor);
  }
};

}  // namespace

Counter::Counter(std::string path, std::string field)
    : path_(std::move(path)),
      field_(std::move(field)),
      file_(open(path_.c_str(), O_RDONLY | O_CLOEXEC)) {
  struct stat status;
  if (fstat(file_, &status) != 0) return;
  device_ = status.st_dev;
  inode_ = status.st_ino;
}

Counter::~Counter() {
  if (still_open()) close(file_);
}

// A daemon closes all its descriptors, and the number may by now belong to another file.
bool Counter::still_open() const {
  struct stat status;  // glibc's fstat() goes through fstatat, which takes twice as long
  return file_ >= 0 && syscall(SYS_fstat, file_, &status) == 0 && status.st_dev == device_ &&
         status.st_ino == inode_;
}

uint64_t Counter::read() const {
  if (still_open()) return parse(file_, path_.c_str());
  if (path_.find('*') == std::string::npos) return read_path(path_.c_str());

  glob_t matches{};
  std::unique_ptr<glob_t, void (*)(glob_t*)> release(&matches, globfree);
  // No match means nothing is used, but only if the folder can be listed.
  std::string folder = path_.substr(0, path_.find('*'));
  if (access(folder.c_str(), R_OK | X_OK) != 0) unreadable(folder.c_str(), strerror(errno));
  glob(path_.c_str(), GLOB_NOSORT, nullptr, &matches);
  uint64_t sum = 0;
  for (size_t i = 0; i < matches.gl_pathc; ++i) {
    try {
      sum += read_path(matches.gl_pathv[i]);
    } catch (const Failure&) {
      // A process's counter goes when the process does.
      if (access(matches.gl_pathv[i], F_OK) == 0) throw;
    }
  }
  return sum;
}

uint64_t Counter::read_path(const char* path) const {
  OpenFile file{open(path, O_RDONLY | O_CLOEXEC)};
  if (file.descriptor < 0) unreadable(path, strerror(errno));
  return parse(file.descriptor, path);
}

uint64_t Counter::parse(int file, const char* path) const {
  char buffer[4096];
  buffer[0] = '\n';
  ssize_t size = pread(file, buffer + 1, sizeof buffer - 1, 0);
  if (size < 0) unreadable(path, strerror(errno));
  std::string_view text(buffer, size + 1);
  if (!field_.empty()) {
    size_t line = text.find('\n' + field_ + ' ');
    if (line == text.npos) unreadable(path, ("it has no " + field_).c_str());
    text.remove_prefix(line + 1 + field_.size());
  }
  text.remove_prefix(std::min(text.find_first_not_of(" \n"), text.size()));
  uint64_t value = 0;
  auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc()) unreadable(path, "it holds no number of bytes");
  return text.substr(end - text.data(), 3) == " kB" ? value * 1024 : value;
}

}  // namespace ortrocm
