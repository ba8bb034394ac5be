#include "hip.h"

#include <cstring>

namespace ortrocm {
namespace {

template <size_t N>
std::string text(const char (&field)[N]) {
  return {field, strnlen(field, N)};
}

}  // namespace

Hip::Hip(const std::vector<std::string>& candidates)
    : library_(candidates),
      get_device_count_(library_.required<hip_api::GetDeviceCount>("hipGetDeviceCount")),
      get_device_(library_.required<hip_api::GetDevice>("hipGetDevice")),
      set_device_(library_.required<hip_api::SetDevice>("hipSetDevice")),
      get_pci_bus_id_(library_.required<hip_api::DeviceGetPCIBusId>("hipDeviceGetPCIBusId")),
      get_properties_(
          library_.optional<hip_api::GetDeviceProperties>("hipGetDevicePropertiesR0600")),
      mem_get_info_(library_.required<hip_api::MemGetInfo>("hipMemGetInfo")),
      get_last_error_(library_.required<hip_api::GetLastError>("hipGetLastError")),
      get_error_name_(library_.required<hip_api::GetErrorName>("hipGetErrorName")) {}

std::vector<HipDevice> Hip::devices() const {
  int count = 0;
  check(get_device_count_(&count), "hipGetDeviceCount");
  std::vector<HipDevice> found;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    char address[32] = {};
    check(get_pci_bus_id_(address, sizeof address, ordinal), "hipDeviceGetPCIBusId");
    hip_api::Properties properties{};
    if (get_properties_) check(get_properties_(&properties, ordinal), "hipGetDeviceProperties");
    found.push_back({text(address), text(properties.uuid), text(properties.name),
                     text(properties.arch), properties.integrated != 0});
  }
  return found;
}

Memory Hip::memory(int ordinal) const {
  int previous = 0;
  check(get_device_(&previous), "hipGetDevice");
  if (previous != ordinal) select(ordinal);
  size_t free = 0, total = 0;
  int status = mem_get_info_(&free, &total);
  if (previous != ordinal) select(previous);
  check(status, "hipMemGetInfo");
  return Memory::from_free(free, total);
}

void Hip::select(int ordinal) const { check(set_device_(ordinal), "hipSetDevice"); }

void Hip::check(int status, const char* call) const {
  if (status == hip_api::kSuccess) return;
  const char* name = get_error_name_(status);
  clear_error();
  throw Failure(std::string(call) + " failed with " + (name ? name : "an unknown error") + " (" +
                std::to_string(status) + ")");
}

}  // namespace ortrocm
