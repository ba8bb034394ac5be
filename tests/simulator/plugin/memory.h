// The stand-in plugin's allocator, copies and streams.
#pragma once

#include "vendor.h"

// It has no arena: each tensor is a hipMalloc and a hipFree.
struct Allocator : OrtAllocator {
  int ordinal;
  Ort::MemoryInfo info;

  explicit Allocator(int ordinal)
      : OrtAllocator{ORT_API_VERSION},
        ordinal(ordinal),
        info("Hip", OrtMemoryInfoDeviceType_GPU, kAmd, ordinal, OrtDeviceMemoryType_DEFAULT, 0,
             OrtDeviceAllocator) {
    Alloc = [](OrtAllocator* self, size_t size) {
      void* pointer = nullptr;
      check_hip(hipSetDevice(static_cast<Allocator*>(self)->ordinal));
      if (size) check_hip(hipMalloc(&pointer, size));
      return pointer;
    };
    Free = [](OrtAllocator* self, void* pointer) {
      hipSetDevice(static_cast<Allocator*>(self)->ordinal);
      hipFree(pointer);
    };
    Info = [](const OrtAllocator* self) -> const OrtMemoryInfo* {
      return static_cast<const Allocator*>(self)->info;
    };
  }
};

struct Copier : OrtDataTransferImpl {
  Copier() : OrtDataTransferImpl{ORT_API_VERSION} {
    Release = [](auto*) noexcept {};
    CanCopy = [](auto*, auto* from, auto* to) noexcept {
      return (is_ours(from) || is_ours(to)) && (is_ours(from) || is_host(from)) &&
             (is_ours(to) || is_host(to));
    };
    CopyTensors = [](auto*, auto** from, auto** to, auto** streams, size_t count) noexcept {
      return attempt([&] {
        for (size_t i = 0; i < count; ++i) copy(from[i], to[i], streams ? streams[i] : nullptr);
      });
    };
  }

 private:
  static bool is_host(const OrtMemoryDevice* device) {
    return Ort::GetEpApi().MemoryDevice_GetDeviceType(device) == OrtMemoryInfoDeviceType_CPU;
  }

  static bool is_ours(const OrtMemoryDevice* device) {
    return !is_host(device) && Ort::GetEpApi().MemoryDevice_GetVendorId(device) == kAmd;
  }

  // An upload ignores the stream, and is done when it returns.
  static void copy(const OrtValue* from, OrtValue* to, OrtSyncStream* stream) {
    const void* source = Ort::ConstValue(from).GetTensorRawData();
    void* target = Ort::UnownedValue(to).GetTensorMutableRawData();
    size_t size = Ort::ConstValue(from).GetTensorSizeInBytes();
    if (!size) return;
    if (is_host(Ort::GetEpApi().Value_GetMemoryDevice(from)))
      return check_hip(hipMemcpy(target, source, size, kHostToDevice));
    int kind = is_host(Ort::GetEpApi().Value_GetMemoryDevice(to)) ? kDeviceToHost : kDeviceToDevice;
    check_hip(stream ? hipMemcpyWithStream(target, source, size, kind,
                                           Ort::GetApi().SyncStream_GetHandle(stream))
                     : hipMemcpy(target, source, size, kind));
  }
};

// Whoever waits for it waits for all of its stream.
struct Notification : OrtSyncNotificationImpl {
  void* stream;

  explicit Notification(void* stream) : OrtSyncNotificationImpl{ORT_API_VERSION}, stream(stream) {
    Release = [](auto* self) noexcept { delete static_cast<Notification*>(self); };
    Activate = [](auto*) noexcept -> OrtStatus* { return nullptr; };
    WaitOnHost = [](auto* self) noexcept {
      return attempt(
          [&] { check_hip(hipStreamSynchronize(static_cast<Notification*>(self)->stream)); });
    };
    WaitOnDevice = [](auto* self, auto*) noexcept { return self->WaitOnHost(self); };
  }
};

struct Stream : OrtSyncStreamImpl {
  void* handle;
  bool is_own;

  explicit Stream(int ordinal, void* users = nullptr)
      : OrtSyncStreamImpl{ORT_API_VERSION}, handle(users), is_own(!users) {
    constexpr unsigned kNonBlocking = 1;
    check_hip(hipSetDevice(ordinal));
    if (is_own) check_hip(hipStreamCreateWithFlags(&handle, kNonBlocking));
    GetHandle = [](auto* self) noexcept { return static_cast<Stream*>(self)->handle; };
    Release = [](auto* self) noexcept {
      if (static_cast<Stream*>(self)->is_own) hipStreamDestroy(self->GetHandle(self));
      delete static_cast<Stream*>(self);
    };
    CreateNotification = [](auto* self, auto** out) noexcept {
      return attempt([&] { *out = new Notification(self->GetHandle(self)); });
    };
    Flush = [](auto* self) noexcept {
      return attempt([&] { check_hip(hipStreamSynchronize(self->GetHandle(self))); });
    };
    OnSessionRunEnd = [](auto*) noexcept -> OrtStatus* { return nullptr; };
  }
};
