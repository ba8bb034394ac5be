// The part of HIP's public API that the stand-in libraries call. They call nothing else, so they
// run on AMD's HIP as well as on the stand-in.
#pragma once

#include <cstddef>

enum { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice };  // hipMemcpyKind

extern "C" {

int hipGetDevice(int* ordinal);
int hipDeviceGetPCIBusId(char* text, int size, int ordinal);
int hipMemGetInfo(size_t* free, size_t* total);
int hipMalloc(void** pointer, size_t size);
int hipFree(void* pointer);
int hipHostMalloc(void** pointer, size_t size, unsigned flags);
int hipHostFree(void* pointer);
int hipMemcpy(void* to, const void* from, size_t size, int kind);
int hipStreamSynchronize(void* stream);
int hipLaunchHostFunc(void* stream, void (*function)(void*), void* data);
}
