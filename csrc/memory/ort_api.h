// The part of ONNX Runtime's C API that ortrocm calls. The wheels ship no header, so the functions
// are taken by their positions in OrtApi, which never change (onnxruntime_c_api.h).
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

namespace ortrocm::ort_api {

struct Env;
struct KeyValuePairs;
struct MemoryInfo;
struct SessionOptions;
struct Status;

// OrtAllocator, at the version that added Reserve. ONNX Runtime 1.17 reads only what precedes it.
struct Allocator {
  uint32_t version = 18;
  void* (*allocate)(Allocator*, size_t);
  void (*free)(Allocator*, void*);
  const MemoryInfo* (*info)(const Allocator*);
  void* (*reserve)(Allocator*, size_t);
};

struct Base {
  void* const* (*get_api)(uint32_t version);
};

constexpr int kWarning = 2, kDeviceAllocator = 0, kDefaultMemory = 0, kGpu = 1;
constexpr uint32_t kAmd = 0x1002;

// A function's signature and position.
template <class Signature, int position>
struct Function {};

constexpr Function<const char*(Status*), 2> kGetErrorMessage;
constexpr Function<Status*(int, const char*, Env**), 3> kCreateEnv;
constexpr Function<Status*(const SessionOptions*, SessionOptions**), 12> kCloneSessionOptions;
constexpr Function<Status*(const char*, int, int, int, MemoryInfo**), 68> kCreateMemoryInfo;
constexpr Function<void(Env*), 92> kReleaseEnv;
constexpr Function<void(Status*), 93> kReleaseStatus;
constexpr Function<void(SessionOptions*), 100> kReleaseSessionOptions;
constexpr Function<Status*(Env*, Allocator*), 176> kRegisterAllocator;
constexpr Function<Status*(Env*, const MemoryInfo*), 177> kUnregisterAllocator;
constexpr Function<Status*(const SessionOptions*, const char*, int*), 237> kHasSessionConfigEntry;
// From 1.23.
constexpr Function<Status*(const char*, int, uint32_t, int32_t, int, size_t, int, MemoryInfo**),
                   320>
    kCreateMemoryInfoV2;
constexpr Function<void(const KeyValuePairs*, const char* const**, const char* const**, size_t*),
                   298>
    kGetKeyValuePairs;
constexpr Function<void(KeyValuePairs*), 300> kReleaseKeyValuePairs;
constexpr Function<Status*(const SessionOptions*, KeyValuePairs**), 379> kGetSessionConfigEntries;

// Set by RegisterCustomOps (bindings/onnxruntime.cpp).
inline void* const* table = nullptr;

template <class Signature, int position, class... Arguments>
auto call(Function<Signature, position>, Arguments... arguments) {
  return reinterpret_cast<Signature*>(table[position])(arguments...);
}

inline void check(Status* status) {
  if (!status) return;
  std::string message = call(kGetErrorMessage, status);
  call(kReleaseStatus, status);
  throw std::runtime_error(message);
}

}  // namespace ortrocm::ort_api
