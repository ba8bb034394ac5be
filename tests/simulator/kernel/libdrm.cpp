// The functions of libdrm through which ROCr asks the graphics half of the driver about a GPU.
#include <amdgpu.h>
#include <amdgpu_drm.h>

#include "../native/state.h"
#include "kfd.h"

struct amdgpu_device {
  const Gpu& gpu;
};

namespace {

std::string render_node(int minor) { return "/dev/dri/renderD" + std::to_string(minor); }

}  // namespace

// libdrm's own refuses a node that is not a character device.
EXPORT int drmOpenRender(int minor) {
  int file = open(render_node(minor).c_str(), O_RDWR | O_CLOEXEC);
  return file < 0 ? -errno : file;
}

EXPORT int amdgpu_device_initialize(int file, uint32_t* major, uint32_t* minor,
                                    amdgpu_device_handle* device) {
  for (const Gpu& gpu : driver().gpus) {
    if (kfd::path_of(file) != render_node(gpu.render_minor)) continue;
    *major = 3;  // the version of amdgpu's DRM interface
    *minor = 59;
    *device = new amdgpu_device{gpu};
    return 0;
  }
  return -EBADF;
}

EXPORT int amdgpu_device_deinitialize(amdgpu_device_handle device) {
  delete device;
  return 0;
}

// ROCr looks this one up at run time, and would find libdrm's, which cannot read our handle.
EXPORT int amdgpu_device_get_fd(amdgpu_device_handle device) {
  return drmOpenRender(device->gpu.render_minor);
}

EXPORT const char* amdgpu_get_marketing_name(amdgpu_device_handle device) {
  return device->gpu.name;
}

EXPORT int amdgpu_query_gpu_info(amdgpu_device_handle device, amdgpu_gpu_info* info) {
  *info = {};
  info->family_id = AMDGPU_FAMILY_NV;
  info->gpu_counter_freq = 100'000;  // kHz
  info->ids_flags = device->gpu.integrated ? AMDGPU_IDS_FLAGS_FUSION : 0;
  return 0;
}
