// What the stand-in MIGraphX's C API asks of its GPU target.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string_view>

struct GpuTarget {
  std::shared_ptr<void> (*allocate)(size_t size);
  std::shared_ptr<void> (*upload)(std::string_view data);
  std::shared_ptr<void> (*create_blas_handle)();
  void (*run)(void* stream, std::function<void()> kernels);
};
