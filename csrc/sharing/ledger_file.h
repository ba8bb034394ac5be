// A file in the ledger (docs/multi-gpu.md). It counts for as long as this process holds its flock.
//
// The allocator writes to these files and runs no Python. Nor can a removed file wait for the GIL,
// which a model that is being compiled may keep for minutes. Hold memory::Lock for every call.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace ortrocm {

class LedgerFile : public std::enable_shared_from_this<LedgerFile> {
 public:
  // The file is called <stem><random><suffix>. A private folder must be this user's, and no link.
  struct Place {
    std::string folder;
    bool is_private;
    std::string stem, suffix;
  };

  // It stays until it is released, but not in a forked child. Throws std::system_error.
  static std::shared_ptr<LedgerFile> create(Place place, std::string_view content);
  static void release_all();
  static void forget_all();

  // Makes again each of this process's files that somebody has removed, and their folder.
  static void put_back_all();

  // From now on, a thread that sleeps in the kernel calls put_back_all() when this file is removed.
  // Throws std::system_error.
  void watch();

  // False if it fails. These are writes and not a mapping, which would raise SIGBUS if somebody
  // truncated the file.
  bool write(uint64_t offset, std::string_view bytes);
  void write_number(uint64_t offset, uint64_t number);

  // For the file's one sum, to which several sessions add.
  void add(uint64_t offset, int64_t change) { write_number(offset, sum_ += change); }

  void release();
  // It then lasts until the program that replaces this one ends.
  void keep_across_exec();

 private:
  explicit LedgerFile(Place place) : place_(std::move(place)) {}
  void make(std::string_view content);
  void put_back();

  Place place_;
  std::string path_;
  int descriptor_ = -1;
  uint64_t sum_ = 0;
  bool watched_ = false;
};

}  // namespace ortrocm
