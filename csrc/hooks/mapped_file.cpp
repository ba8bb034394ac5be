#include "mapped_file.h"

#include <cinttypes>
#include <fstream>
#include <map>

#include "../memory/lock.h"

namespace ortrocm::hooks {

std::string mapped_file_name(const void* address) {
  // A library calls HIP from few places, and GPU libraries are never unloaded.
  static auto& known = *new std::map<const void*, std::string>;
  {
    memory::Lock lock;
    if (auto found = known.find(address); found != known.end()) return found->second;
  }
  std::string name;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; getline(maps, line);) {
    uintptr_t start = 0, end = 0, wanted = reinterpret_cast<uintptr_t>(address);
    sscanf(line.c_str(), "%" SCNxPTR "-%" SCNxPTR, &start, &end);
    if (size_t slash = line.rfind('/'); start <= wanted && wanted < end && slash != line.npos)
      name = line.substr(slash + 1);
  }
  memory::Lock lock;
  return known[address] = name;
}

}  // namespace ortrocm::hooks
