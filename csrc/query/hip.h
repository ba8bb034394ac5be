#pragma once

#include <string>
#include <vector>

#include "../vendor_api.h"
#include "memory.h"
#include "shared_library.h"

namespace ortrocm {

struct HipDevice {
  std::string pci_address, uuid, name, arch;
  bool integrated;
};

// One copy of the HIP runtime. Loading it starts nothing; the first query does.
class Hip {
 public:
  struct Functions {
    hip_api::GetDeviceCount* get_device_count;
    hip_api::GetDevice* get_device;
    hip_api::SetDevice* set_device;
    hip_api::DeviceGetPCIBusId* get_pci_bus_id;
    hip_api::GetDeviceProperties* get_properties;  // null before ROCm 6
    hip_api::MemGetInfo* mem_get_info;
    hip_api::GetLastError* get_last_error;
    hip_api::GetErrorName *get_error_name, *get_error_string;
    hip_api::Malloc* malloc;
    hip_api::HostMalloc* host_malloc;
    hip_api::Free *free, *host_free;
    hip_api::Memcpy* memcpy;
    hip_api::MemcpyOnStream *memcpy_async, *memcpy_with_stream;
    hip_api::StreamSynchronize* synchronize_stream;
    hip_api::DeviceSynchronize* synchronize;
    hip_api::ExchangeCaptureMode* exchange_capture_mode;  // may be null
  };

  // Makes a GPU the thread's current device until the end of the scope.
  class OnDevice {
   public:
    OnDevice(const Hip& hip, int ordinal);
    ~OnDevice();
    OnDevice(const OnDevice&) = delete;

   private:
    const Hip& hip_;
    int previous_ = -1;  // none to go back to
  };

  explicit Hip(const std::vector<std::string>& candidates);

  std::vector<HipDevice> devices() const;
  Memory memory(int ordinal) const;
  void copy_to_host(void* to, const void* from, size_t size) const;
  void wait_for_stream(void* stream) const;

  // From ROCm 7 an error stays on the thread until it is read, and fails the next kernel launch.
  void clear_error() const { functions_.get_last_error(); }

  const Functions& functions() const { return functions_; }

 private:
  void check(int status, const char* call) const;

  Functions functions_;
};

}  // namespace ortrocm
