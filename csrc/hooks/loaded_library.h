#pragma once

#include <link.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ortrocm {

// A library that is in the process already, and its import table.
// Nearly every function here takes the loader's lock, so call them without the GIL: threadpoolctl
// runs Python inside dl_iterate_phdr, and so takes the two in the other order.
class LoadedLibrary {
 public:
  static std::vector<LoadedLibrary> all();
  static LoadedLibrary at(const std::string& path);  // as `path()` gives it; else it throws

  // Changes whenever a library is loaded or unloaded.
  static uint64_t generation();

  const std::string& path() const { return path_; }
  std::string_view file_name() const;

  // Its code and constants, as they were loaded. The file may have been replaced since.
  std::vector<std::string_view> image() const;

  // The paths of the libraries that it is linked to.
  std::vector<std::string> needs() const;

  // The functions that it imports, of those whose names start so.
  std::vector<std::string> imports(std::string_view prefix) const;

  // The function that the loader would bind it to, whether or not it imports it; or null.
  void* definition_of(const char* function) const;

  // Where this library's calls to an imported function go; null if it does not import it.
  void* target_of(const char* function) const;

  // Sends its calls that would go to `from` to `to`. Calls bound elsewhere are left alone.
  void redirect(const char* function, void* from, void* to) const;

  // Makes `to` what the loader finds from now on, in place of the exported function at `from`.
  // Calls that are bound already stay as they are.
  static void reexport(const char* function, void* from, void* to);

 private:
  explicit LoadedLibrary(const dl_phdr_info& info);
  void* pin() const;
  std::vector<uintptr_t> dynamic_entries(int tag) const;
  uintptr_t dynamic_table(int tag) const;
  std::vector<std::pair<const char*, void**>> import_table() const;
  std::vector<void**> slots(const char* function) const;
  void* target_in(void** slot, const char* function) const;
  void store(void** place, void* value) const;
  bool in_segment(uint32_t type, uint32_t flags, const void* address) const;

  std::string path_;
  uintptr_t base_;
  std::vector<ElfW(Phdr)> segments_;
};

}  // namespace ortrocm
