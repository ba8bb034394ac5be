#include "placement.h"

#include <malloc.h>

#include <atomic>
#include <utility>

#include "loaded_library.h"

namespace ortrocm::hooks {
namespace {

constexpr char kOperatorNew[] = "_Znwm";

std::atomic<void* (*)(size_t)> real_new{nullptr};
// All other calls read only this, which costs less than a shared library's thread_local.
std::atomic<bool> placing{false};
thread_local void* next_place = nullptr;

void* hooked_new(size_t size) {
  if (placing.load(std::memory_order_relaxed) && next_place) {
    void* place = std::exchange(next_place, nullptr);
    // A far smaller request is not for the object, and its owner would free the place.
    if (size_t room = malloc_usable_size(place); room / 2 < size && size <= room) return place;
  }
  return real_new.load()(size);
}

}  // namespace

void prepare_placement(const std::string& prefix) {
  void* hook = reinterpret_cast<void*>(hooked_new);
  for (const auto& library : LoadedLibrary::all()) {
    if (library.file_name().rfind(prefix, 0) != 0) continue;
    void* target = library.target_of(kOperatorNew);
    if (!target || target == hook) continue;
    real_new = reinterpret_cast<void* (*)(size_t)>(target);
    library.redirect(kOperatorNew, target, hook);
  }
}

Placement::Placement(void* place) {
  next_place = place;
  placing = true;
}

Placement::~Placement() {
  next_place = nullptr;
  placing = false;
}

}  // namespace ortrocm::hooks
