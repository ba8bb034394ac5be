// What all parts of the simulated kernel driver share.
//
// Buffers, events and queues each have one mutex. The queues' is taken before the other two.
// None of the three is ever destroyed, because HIP still calls the driver from its destructors.
#pragma once

#include <linux/kfd_ioctl.h>

#include <cerrno>
#include <chrono>
#include <cstdint>
#include <string>

// Replaces the function of this name in the process. All other symbols are hidden.
#define EXPORT extern "C" __attribute__((visibility("default")))

namespace kfd {

// N, for version 1.N of the KFD interface.
uint32_t minor_version();

// The path of an open file.
std::string path_of(int file);

// The one clock of the CPU and every GPU.
inline uint64_t nanoseconds() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}

template <class T>
T* pointer(uint64_t address) {
  return reinterpret_cast<T*>(address);
}

}  // namespace kfd
