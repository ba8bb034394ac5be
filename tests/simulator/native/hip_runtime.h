// What the parts of the stand-in HIP share.
#pragma once

#include <utility>
#include <vector>

#include "heap.h"
#include "hip_api.h"
#include "stream.h"

// A process may load two copies of HIP, and neither must find the other's state.
#pragma GCC visibility push(hidden)

enum {
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNoDevice = 100,
  kInvalidDevice = 101,
  kInvalidHandle = 400,
  kNotReady = 600,
};

// One visible GPU, as this process uses it.
struct Device {
  Device(Process& process, int node) : node(node), heap(process, node) {}
  Gpu& gpu() const { return driver().gpus[node]; }

  int node;
  Heap heap;
  bool has_queue = false;  // under the HostLock, like the heap
};

struct Runtime {
  Runtime();
  Device* device(int ordinal) {
    return size_t(ordinal) < devices.size() ? &devices[ordinal] : nullptr;
  }

  Process& process = register_process();
  std::deque<Device> devices;
};

// hip.cpp
Runtime& runtime();
bool in_forked_child();
int current_ordinal();
int fail(int error);

// hip_memory.cpp
void take_queue_memory(Device& device);

// hip_streams.cpp
int enqueue(void* stream, Stream::Work work, bool wait = false);
void finish_streams(int ordinal);

#pragma GCC visibility pop
