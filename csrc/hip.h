#pragma once

#include <string>
#include <vector>

#include "memory.h"
#include "shared_library.h"
#include "vendor_api.h"

namespace ortrocm {

struct HipDevice {
  std::string pci_address, uuid, name, arch;
  bool integrated;
};

// One copy of the HIP runtime. Loading it starts nothing; the first query does.
class Hip {
 public:
  explicit Hip(const std::vector<std::string>& candidates);

  std::vector<HipDevice> devices() const;

  // Leaves the thread's current device as it was.
  Memory memory(int ordinal) const;

  void select(int ordinal) const;

  // From ROCm 7 an error stays on the thread until it is read, and fails the next kernel launch.
  void clear_error() const { get_last_error_(); }

  const SharedLibrary& library() const { return library_; }

 private:
  void check(int status, const char* call) const;

  SharedLibrary library_;
  hip_api::GetDeviceCount* get_device_count_;
  hip_api::GetDevice* get_device_;
  hip_api::SetDevice* set_device_;
  hip_api::DeviceGetPCIBusId* get_pci_bus_id_;
  hip_api::GetDeviceProperties* get_properties_;  // from ROCm 6
  hip_api::MemGetInfo* mem_get_info_;
  hip_api::GetLastError* get_last_error_;
  hip_api::GetErrorName* get_error_name_;
};

}  // namespace ortrocm
