#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

namespace ortrocm {

// A number of bytes in a kernel file. Reading takes no lock, so it is safe across fork.
class Counter {
 public:
  // With `field`, the number follows that word at the start of a line. A `path` with a `*` in it
  // gives the sum over all files that match.
  Counter(std::string path, std::string field);
  ~Counter();
  Counter(const Counter&) = delete;
  Counter& operator=(const Counter&) = delete;

  uint64_t read() const;

 private:
  bool still_open() const;
  uint64_t read_path(const char* path) const;
  uint64_t parse(int file, const char* path) const;

  std::string path_, field_;
  int file_;
  dev_t device_ = 0;
  ino_t inode_ = 0;
};

}  // namespace ortrocm
