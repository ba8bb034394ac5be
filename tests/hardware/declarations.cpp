// Compiles only if csrc/vendor_api.h agrees with AMD's headers.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <rocm_smi/rocm_smi.h>

#include <type_traits>

#include "vendor_api.h"

// A type as the calling convention sees it: an enum is an int.
template <class T, class = void>
struct Plain {
  using type = T;
};
template <class T>
struct Plain<T, std::enable_if_t<std::is_enum_v<T> && sizeof(T) == sizeof(int)>> {
  using type = int;
};

template <>
struct Plain<hipStream_t> {
  using type = void*;
};
template <>
struct Plain<hipStreamCaptureMode*> {
  using type = int*;
};

template <class Result, class... Arguments>
auto plain(Result (*)(Arguments...)) ->
    typename Plain<Result>::type (*)(typename Plain<Arguments>::type...);

#define SAME(ours, theirs) static_assert(std::is_same_v<ours*, decltype(plain(theirs))>)

namespace hip_api = ortrocm::hip_api;
namespace rsmi_api = ortrocm::rsmi_api;

static_assert(hip_api::kSuccess == hipSuccess && hip_api::kOutOfMemory == hipErrorOutOfMemory);
SAME(hip_api::GetDeviceCount, hipGetDeviceCount);
SAME(hip_api::GetDevice, hipGetDevice);
SAME(hip_api::SetDevice, hipSetDevice);
SAME(hip_api::DeviceGetPCIBusId, hipDeviceGetPCIBusId);
SAME(hip_api::MemGetInfo, hipMemGetInfo);
SAME(hip_api::GetLastError, hipGetLastError);
SAME(hip_api::GetErrorName, hipGetErrorName);
SAME(hip_api::GetErrorName, hipGetErrorString);
SAME(hip_api::Free, hipFree);
SAME(hip_api::Free, hipHostFree);
SAME(hip_api::HostMalloc, static_cast<hipError_t (*)(void**, size_t, unsigned)>(hipHostMalloc));
SAME(hip_api::Memcpy, hipMemcpy);
SAME(hip_api::MemcpyOnStream, hipMemcpyAsync);
SAME(hip_api::MemcpyOnStream, hipMemcpyWithStream);
SAME(hip_api::StreamSynchronize, hipStreamSynchronize);
SAME(hip_api::DeviceSynchronize, hipDeviceSynchronize);
SAME(hip_api::ExchangeCaptureMode, hipThreadExchangeStreamCaptureMode);
static_assert(hip_api::kNoDevice == hipErrorNoDevice &&
              hip_api::kDeviceToHost == hipMemcpyDeviceToHost);
static_assert(hip_api::kCaptureModeRelaxed == hipStreamCaptureModeRelaxed);
SAME(hip_api::Malloc, static_cast<hipError_t (*)(void**, size_t)>(hipMalloc));

static_assert(sizeof(hip_api::Properties) == 1472);
#if HIP_VERSION_MAJOR >= 6
static_assert(sizeof(hip_api::Properties) == sizeof(hipDeviceProp_t));
static_assert(offsetof(hip_api::Properties, uuid) == offsetof(hipDeviceProp_t, uuid));
static_assert(offsetof(hip_api::Properties, integrated) == offsetof(hipDeviceProp_t, integrated));
static_assert(offsetof(hip_api::Properties, arch) == offsetof(hipDeviceProp_t, gcnArchName));
#endif

static_assert(rsmi_api::kSuccess == RSMI_STATUS_SUCCESS);
static_assert(rsmi_api::kVram == RSMI_MEM_TYPE_VRAM && rsmi_api::kGtt == RSMI_MEM_TYPE_GTT);
SAME(rsmi_api::Init, rsmi_init);
SAME(rsmi_api::NumMonitorDevices, rsmi_num_monitor_devices);
SAME(rsmi_api::DevPciIdGet, rsmi_dev_pci_id_get);
SAME(rsmi_api::DevMemoryGet, rsmi_dev_memory_total_get);
SAME(rsmi_api::DevMemoryGet, rsmi_dev_memory_usage_get);
SAME(rsmi_api::StatusString, rsmi_status_string);
#ifdef HAS_THREAD_ONLY_FLAG
static_assert(rsmi_api::kThreadOnlyMutex == RSMI_INIT_FLAG_THRAD_ONLY_MUTEX);
#endif
