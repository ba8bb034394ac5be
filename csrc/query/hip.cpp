#include "hip.h"

#include <cstring>

namespace ortrocm {
namespace {

template <size_t N>
std::string text(const char (&field)[N]) {
  return {field, strnlen(field, N)};
}

}  // namespace

Hip::Hip(const std::vector<std::string>& candidates) {
  using namespace hip_api;
  SharedLibrary library(candidates);
  functions_ = {library.required<GetDeviceCount>("hipGetDeviceCount"),
                library.required<GetDevice>("hipGetDevice"),
                library.required<SetDevice>("hipSetDevice"),
                library.required<DeviceGetPCIBusId>("hipDeviceGetPCIBusId"),
                library.optional<GetDeviceProperties>("hipGetDevicePropertiesR0600"),
                library.required<MemGetInfo>("hipMemGetInfo"),
                library.required<GetLastError>("hipGetLastError"),
                library.required<GetErrorName>("hipGetErrorName"),
                library.required<GetErrorName>("hipGetErrorString"),
                library.required<Malloc>("hipMalloc"),
                library.required<HostMalloc>("hipHostMalloc"),
                library.required<Free>("hipFree"),
                library.required<Free>("hipHostFree"),
                library.required<Memcpy>("hipMemcpy"),
                library.required<MemcpyOnStream>("hipMemcpyAsync"),
                library.required<MemcpyOnStream>("hipMemcpyWithStream"),
                library.required<StreamSynchronize>("hipStreamSynchronize"),
                library.required<DeviceSynchronize>("hipDeviceSynchronize"),
                library.optional<ExchangeCaptureMode>("hipThreadExchangeStreamCaptureMode")};
}

Hip::OnDevice::OnDevice(const Hip& hip, int ordinal) : hip_(hip) {
  int current = 0;
  hip.check(hip.functions_.get_device(&current), "hipGetDevice");
  if (current == ordinal) return;
  hip.check(hip.functions_.set_device(ordinal), "hipSetDevice");
  previous_ = current;
}

Hip::OnDevice::~OnDevice() {
  if (previous_ >= 0) hip_.functions_.set_device(previous_);
}

std::vector<HipDevice> Hip::devices() const {
  int count = 0;
  check(functions_.get_device_count(&count), "hipGetDeviceCount");
  std::vector<HipDevice> found;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    char address[32] = {};
    check(functions_.get_pci_bus_id(address, sizeof address, ordinal), "hipDeviceGetPCIBusId");
    hip_api::Properties properties{};
    if (functions_.get_properties)
      check(functions_.get_properties(&properties, ordinal), "hipGetDeviceProperties");
    found.push_back({text(address), text(properties.uuid), text(properties.name),
                     text(properties.arch), properties.integrated != 0});
  }
  return found;
}

Memory Hip::memory(int ordinal) const {
  OnDevice device(*this, ordinal);
  size_t free = 0, total = 0;
  check(functions_.mem_get_info(&free, &total), "hipMemGetInfo");
  return Memory::from_free(free, total);
}

void Hip::wait_for_stream(void* stream) const {
  check(functions_.synchronize_stream(stream), "hipStreamSynchronize");
}

void Hip::copy_to_host(void* to, const void* from, size_t size) const {
  check(functions_.synchronize(), "hipDeviceSynchronize");  // a copy waits for no other stream
  check(functions_.memcpy(to, from, size, hip_api::kDeviceToHost), "hipMemcpy");
}

void Hip::check(int status, const char* call) const {
  if (status == hip_api::kSuccess) return;
  const char* name = functions_.get_error_name(status);
  clear_error();
  throw Failure(std::string(call) + " failed with " + (name ? name : "an unknown error") + " (" +
                std::to_string(status) + ")");
}

}  // namespace ortrocm
