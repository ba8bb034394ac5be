#pragma once

#include <optional>

#include "../memory/driver.h"
#include "../query/gauge.h"
#include "../query/hip.h"

namespace ortrocm {

// One GPU, through HIP. Each function leaves the thread's current device as it was.
class HipDriver : public memory::Driver {
 public:
  HipDriver(const Hip& hip, int ordinal, std::optional<Gauge> gauge)
      : hip(hip), ordinal(ordinal), gauge_(std::move(gauge)) {}

  int allocate(void** pointer, size_t size) override;
  void free(void* pointer) override;
  bool synchronize() override;
  memory::Free free_bytes() override;
  bool evict(uint64_t bytes) override;
  void blocking(const std::function<void()>& work) override;

  const Hip hip;
  const int ordinal;
  std::function<bool(uint64_t)> evictor;  // the GIL guards it

 private:
  template <class Work>
  int on_device(Work work);

  const std::optional<Gauge> gauge_;
};

}  // namespace ortrocm
