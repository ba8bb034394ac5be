"""Writes a host's /sys and /dev into a folder."""

import os

from .hosts import GIB, MIB


def write_tree(host, root):
    for folder in ("sys/devices/system", "sys/class/drm", "sys/fs/cgroup", "dev/shm", "dev/dri"):
        (root / folder).mkdir(parents=True)
    if host.wsl:
        (root / "dev/dxg").touch()
    elif host.gpus:
        (root / "dev/kfd").touch()
        kfd = root / "sys/class/kfd/kfd"
        (kfd / "proc").mkdir(parents=True)
        _write_node(kfd / "topology/nodes/0", 0, 64 * GIB, cpu_cores_count=16, simd_count=0)
        # Starting at 7 makes the node numbers of larger hosts sort differently as text.
        first = 7 if len(host.gpus) == 8 else 1
        for number in range(1, first):
            _write_node(kfd / f"topology/nodes/{number}", 0, GIB, cpu_cores_count=16, simd_count=0)
        for number, gpu in enumerate(host.gpus, first):
            _write_gpu_node(kfd / f"topology/nodes/{number}", gpu)
            _write_drm_device(root, gpu)


def card_folder(gpu):
    return f"/sys/devices/pci0000:{gpu.bus:02x}/{gpu.card_address}"


def usage_counter(gpu):
    return f"{card_folder(gpu)}/mem_info_{'gtt' if gpu.shared_pool else 'vram'}_used"


def _write(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(f"{value}\n")


def _link(link, target):
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(os.path.relpath(target, link.parent))


def _write_node(folder, gpu_id, size, **properties):
    (folder / "io_links").mkdir(parents=True)
    text = "\n".join(f"{name} {value}" for name, value in properties.items())
    _write(folder, gpu_id=gpu_id, name="ip discovery" if gpu_id else "", properties=text)
    _write(folder / "mem_banks/0", properties=f"heap_type {int(gpu_id > 0)}\nsize_in_bytes {size}")


def _write_gpu_node(folder, gpu):
    _write_node(
        folder,
        gpu.gpu_id,
        gpu.size,
        cpu_cores_count=0,
        simd_count=144,
        mem_banks_count=1,
        array_count=8,
        simd_arrays_per_engine=2,
        cu_per_simd_array=10,
        gfx_target_version=gpu.gfx,
        vendor_id=0x1002,
        device_id=0x73BF,
        location_id=gpu.location_id,
        domain=0,
        drm_render_minor=gpu.render_minor,
        hive_id=0,
        local_mem_size=0,
        unique_id=gpu.unique_id,
    )


def _write_drm_device(root, gpu):
    if gpu.partition:
        device = root / f"sys/devices/platform/amdgpu_xcp_{gpu.card}"
    else:
        device = root / card_folder(gpu).lstrip("/")
        _write_card(device, gpu)
        _link(root / "sys/bus/pci/devices" / gpu.card_address, device)
    for node in (f"card{gpu.card}", f"renderD{gpu.render_minor}"):
        folder = device / "drm" / node
        folder.mkdir(parents=True)
        # rocm_smi takes the PCI address from the text of this link.
        (folder / "device").symlink_to(f"../../../{device.name}")
        _link(root / "sys/class/drm" / node, folder)
        if gpu.in_container:
            (root / "dev/dri" / node).touch()


def _write_card(folder, gpu):
    _write(
        folder,
        vendor="0x1002",
        device="0x73bf",
        revision="0xc1",
        product_name=gpu.name,
        unique_id=f"{gpu.unique_id:016x}",
        vbios_version="113-SIMULATED",
        gpu_busy_percent=0,
        mem_info_vram_total=gpu.vram,
        mem_info_vram_used=0,
        mem_info_vis_vram_total=256 * MIB,
        mem_info_vis_vram_used=16 * MIB,
        mem_info_gtt_total=gpu.shared_pool or 32 * GIB,
        mem_info_gtt_used=0,
    )
    if gpu.arch == "gfx942":
        _write(folder, current_compute_partition="CPX" if gpu.partitions > 1 else "SPX")
