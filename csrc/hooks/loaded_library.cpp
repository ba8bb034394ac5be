#include "loaded_library.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <shared_mutex>

#include "../query/shared_library.h"

namespace ortrocm {
namespace {

// A child that is forked during dl_iterate_phdr hangs in its own next one, and in dlopen: glibc
// leaves the loader's lock held there, as seen on 2.36. So a fork waits for our walks to end.
// A walk may itself wait for a thread that needs the forking thread's GIL, so that wait has an end.
constexpr std::chrono::seconds kForkPatience{2};
std::shared_timed_mutex* walks = new std::shared_timed_mutex;
thread_local bool holds_back_walks = false;

[[maybe_unused]] const int fork_handlers = pthread_atfork(
    [] {
      holds_back_walks = walks->try_lock_until(std::chrono::system_clock::now() + kForkPatience);
    },
    [] {
      if (holds_back_walks) walks->unlock();
    },
    [] { walks = new std::shared_timed_mutex; });

void walk(int (*visit)(dl_phdr_info*, size_t, void*), void* argument) {
  std::shared_lock lock(*walks);
  dl_iterate_phdr(visit, argument);
}

}  // namespace

LoadedLibrary::LoadedLibrary(const dl_phdr_info& info)
    : path_(info.dlpi_name),
      base_(info.dlpi_addr),
      segments_(info.dlpi_phdr, info.dlpi_phdr + info.dlpi_phnum) {}

std::vector<LoadedLibrary> LoadedLibrary::all() {
  std::vector<LoadedLibrary> libraries;
  auto add = [](dl_phdr_info* info, size_t, void* found) {
    if (*info->dlpi_name) static_cast<decltype(libraries)*>(found)->push_back(LoadedLibrary(*info));
    return 0;
  };
  walk(add, &libraries);
  return libraries;
}

LoadedLibrary LoadedLibrary::at(const std::string& path) {
  for (auto& library : all())
    if (library.path() == path && library.pin()) return library;
  throw Failure(path + " is not loaded");
}

uint64_t LoadedLibrary::generation() {
  uint64_t changes = 0;
  auto read = [](dl_phdr_info* info, size_t, void* out) {
    *static_cast<uint64_t*>(out) = info->dlpi_adds + info->dlpi_subs;
    return 1;
  };
  walk(read, &changes);
  return changes;
}

std::string_view LoadedLibrary::file_name() const {
  return std::string_view(path_).substr(path_.rfind('/') + 1);
}

std::vector<std::string_view> LoadedLibrary::image() const {
  std::vector<std::string_view> parts;
  for (const auto& segment : segments_)
    if (segment.p_type == PT_LOAD && (segment.p_flags & (PF_R | PF_W)) == PF_R)
      parts.emplace_back(reinterpret_cast<const char*>(base_ + segment.p_vaddr), segment.p_filesz);
  return parts;
}

std::vector<std::string> LoadedLibrary::needs() const {
  std::vector<std::string> paths;
  auto* names = reinterpret_cast<const char*>(dynamic_table(DT_STRTAB));
  for (uintptr_t name : dynamic_entries(DT_NEEDED)) {
    link_map* map = nullptr;
    void* handle = dlopen(names + name, RTLD_LAZY | RTLD_NOLOAD);
    if (handle && dlinfo(handle, RTLD_DI_LINKMAP, &map) == 0) paths.push_back(map->l_name);
  }
  return paths;
}

std::vector<std::string> LoadedLibrary::imports(std::string_view prefix) const {
  std::vector<std::string> names;
  for (auto [name, slot] : import_table())
    if (std::string_view(name).substr(0, prefix.size()) == prefix) names.push_back(name);
  return names;
}

void* LoadedLibrary::definition_of(const char* function) const {
  void* global = global_symbol(function);
  return global ? global : loaded_symbol(path_.c_str(), function);
}

void* LoadedLibrary::target_of(const char* function) const {
  auto found = slots(function);
  return found.empty() ? nullptr : target_in(found.front(), function);
}

void LoadedLibrary::redirect(const char* function, void* from, void* to) const {
  for (void** slot : slots(function))
    if (target_in(slot, function) == from) store(slot, to);
}

void LoadedLibrary::reexport(const char* function, void* from, void* to) {
  Dl_info info;
  ElfW(Sym)* symbol = nullptr;
  if (!dladdr1(from, &info, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT)) return;
  if (!symbol || strcmp(info.dli_sname, function)) return;
  for (const auto& library : all()) {
    if (!library.in_segment(PT_LOAD, 0, symbol)) continue;
    // The loader adds the load address to a symbol's value, and the sum may wrap around.
    uintptr_t value = reinterpret_cast<uintptr_t>(to) - library.base_;
    library.store(reinterpret_cast<void**>(&symbol->st_value), reinterpret_cast<void*>(value));
  }
}

void LoadedLibrary::store(void** place, void* value) const {
  const uintptr_t page_size = sysconf(_SC_PAGESIZE);
  auto* page = reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(place) & -page_size);
  // The loader write-protects the pages whose last byte lies in the RELRO segment.
  bool locked =
      !in_segment(PT_LOAD, PF_W, place) || in_segment(PT_GNU_RELRO, 0, page + page_size - 1);
  int access = PROT_READ | (in_segment(PT_LOAD, PF_X, place) ? PROT_EXEC : 0);
  if (locked && mprotect(page, page_size, access | PROT_WRITE) != 0) return;
  __atomic_store_n(place, value, __ATOMIC_RELEASE);
  if (locked) mprotect(page, page_size, access);
}

// Waits until another thread has finished loading the library, and keeps it loaded.
void* LoadedLibrary::pin() const { return dlopen(path_.c_str(), RTLD_LAZY | RTLD_NOLOAD); }

std::vector<uintptr_t> LoadedLibrary::dynamic_entries(int tag) const {
  std::vector<uintptr_t> values;
  for (const auto& segment : segments_) {
    if (segment.p_type != PT_DYNAMIC) continue;
    for (auto* entry = reinterpret_cast<ElfW(Dyn)*>(base_ + segment.p_vaddr); entry->d_tag; ++entry)
      if (entry->d_tag == tag) values.push_back(entry->d_un.d_val);
  }
  return values;
}

// glibc adds the load address to these entries, unless the segment is read-only.
uintptr_t LoadedLibrary::dynamic_table(int tag) const {
  for (uintptr_t value : dynamic_entries(tag)) return value < base_ ? base_ + value : value;
  return 0;
}

std::vector<void**> LoadedLibrary::slots(const char* function) const {
  std::vector<void**> found;
  for (auto [name, slot] : import_table())
    if (!strcmp(name, function)) found.push_back(slot);
  return found;
}

std::vector<std::pair<const char*, void**>> LoadedLibrary::import_table() const {
  if (!pin()) return {};
  auto* symbols = reinterpret_cast<const ElfW(Sym)*>(dynamic_table(DT_SYMTAB));
  auto* names = reinterpret_cast<const char*>(dynamic_table(DT_STRTAB));

  std::vector<std::pair<const char*, void**>> found;
  for (auto [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, std::pair{DT_RELA, DT_RELASZ}}) {
    auto* entries = reinterpret_cast<const ElfW(Rela)*>(dynamic_table(table));
    auto bytes = dynamic_entries(size);
    for (size_t i = 0; !bytes.empty() && i < bytes[0] / sizeof *entries; ++i) {
      const auto& symbol = symbols[ELF64_R_SYM(entries[i].r_info)];
      auto* slot = reinterpret_cast<void**>(base_ + entries[i].r_offset);
      if (symbol.st_name && symbol.st_shndx == SHN_UNDEF && in_segment(PT_LOAD, PF_W, slot))
        found.emplace_back(names + symbol.st_name, slot);
    }
  }
  return found;
}

void* LoadedLibrary::target_in(void** slot, const char* function) const {
  void* target = __atomic_load_n(slot, __ATOMIC_ACQUIRE);
  // A lazy slot points back into its library until the first call.
  return in_segment(PT_LOAD, PF_X, target) ? definition_of(function) : target;
}

bool LoadedLibrary::in_segment(uint32_t type, uint32_t flags, const void* address) const {
  uintptr_t offset = reinterpret_cast<uintptr_t>(address) - base_;
  for (const auto& segment : segments_)
    if (segment.p_type == type && (segment.p_flags & flags) == flags &&
        offset - segment.p_vaddr < segment.p_memsz)
      return true;
  return false;
}

}  // namespace ortrocm
