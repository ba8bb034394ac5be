// The part of HIP and rocm_smi that ortrocm calls, declared here so that it builds without ROCm.
// tests/hardware/declarations.cpp checks this file against AMD's headers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ortrocm::hip_api {

constexpr int kSuccess = 0;
constexpr int kOutOfMemory = 2;
constexpr int kNoDevice = 100;
constexpr int kDeviceToHost = 2;
constexpr int kCaptureModeRelaxed = 2;

// hipDeviceProp_tR0600: the suffix names a layout that AMD has frozen.
struct alignas(8) Properties {
  char name[256];
  char uuid[16];
  char unused0[124];
  int integrated;
  char unused1[760];
  char arch[256];
  char unused2[56];
};

using GetDeviceCount = int(int*);
using GetDevice = int(int*);
using SetDevice = int(int);
using DeviceGetPCIBusId = int(char*, int, int);
using GetDeviceProperties = int(Properties*, int);
using MemGetInfo = int(size_t*, size_t*);
using GetLastError = int();
using GetErrorName = const char*(int);
using Malloc = int(void**, size_t);
using Free = int(void*);
using HostMalloc = int(void**, size_t, unsigned);
using Memcpy = int(void*, const void*, size_t, int);
using MemcpyOnStream = int(void*, const void*, size_t, int, void*);
using StreamSynchronize = int(void*);
using DeviceSynchronize = int();
using ExchangeCaptureMode = int(int*);

}  // namespace ortrocm::hip_api

namespace ortrocm::rsmi_api {

constexpr int kSuccess = 0;
constexpr int kVram = 0;
constexpr int kGtt = 2;
constexpr uint64_t kThreadOnlyMutex = 0x400000000000000;

using Init = int(uint64_t);
using NumMonitorDevices = int(uint32_t*);
using DevPciIdGet = int(uint32_t, uint64_t*);
using DevMemoryGet = int(uint32_t, int, uint64_t*);
using StatusString = int(int, const char**);

}  // namespace ortrocm::rsmi_api
