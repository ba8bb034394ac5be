"""Writes a host's /sys and /dev into a folder."""

import os

from .hosts import GIB, MIB


def write_tree(host, root):
    for folder in ("sys/devices/system", "sys/class/drm", "sys/fs/cgroup", "dev/shm", "dev/dri"):
        (root / folder).mkdir(parents=True)
    if kib := host.ram // 1024:
        _write(root, meminfo=f"MemTotal: {kib} kB\nMemAvailable: {kib} kB")
    if host.wsl:
        (root / "dev/dxg").touch()
    elif host.gpus:
        (root / "dev/kfd").touch()
        _write_topology(root, host.gpus, host.ram or 64 * GIB)
        for gpu in host.gpus:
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


def _write_properties(folder, **properties):
    _write(folder, properties="\n".join(f"{name} {value}" for name, value in properties.items()))


def _write_topology(root, gpus, ram):
    """What KFD shows: nodes for the CPUs, then one for each GPU, on a PCIe link to the first."""
    kfd = root / "sys/devices/virtual/kfd/kfd"
    (kfd / "proc").mkdir(parents=True)
    _link(root / "sys/class/kfd/kfd", kfd)
    _write(kfd / "topology", generation_id=1, system_properties="platform_oem 0")
    nodes = kfd / "topology/nodes"
    _write_cpu_node(nodes / "0", ram, io_links_count=len(gpus))
    # Starting at 7 makes the node numbers of larger hosts sort differently as text.
    first = 7 if len(gpus) == 8 else 1
    for number in range(1, first):
        _write_cpu_node(nodes / str(number), GIB)
    for index, gpu in enumerate(gpus):
        number = first + index
        _write_gpu_node(nodes / str(number), gpu)
        _write_pcie_link(nodes / f"0/io_links/{index}", node_from=0, node_to=number)
        _write_pcie_link(nodes / f"{number}/io_links/0", node_from=number, node_to=0)


def _write_pcie_link(folder, **ends):
    _write_properties(folder, type=2, **ends, weight=20, flags=1)


def _write_node(folder, gpu_id, size, **properties):
    (folder / "io_links").mkdir(parents=True)
    _write(folder, gpu_id=gpu_id, name="ip discovery" if gpu_id else "")
    _write_properties(folder, **properties, mem_banks_count=1)
    _write_properties(folder / "mem_banks/0", heap_type=int(gpu_id > 0), size_in_bytes=size)


def _write_cpu_node(folder, size, **properties):
    _write_node(folder, 0, size, cpu_cores_count=os.cpu_count(), simd_count=0, **properties)


def _write_gpu_node(folder, gpu):
    cdna = gpu.gfx < 100000
    first_simd = 2**31 + 4096 * gpu.card
    cache_kib = {1: 32, 2: 4096}
    _write_node(
        folder,
        gpu.gpu_id,
        gpu.size,
        cpu_cores_count=0,
        simd_count=144,
        gfx_target_version=gpu.gfx,
        vendor_id=0x1002,
        device_id=gpu.pci_id,
        location_id=gpu.location_id,
        domain=0,
        drm_render_minor=gpu.render_minor,
        hive_id=0,
        local_mem_size=0,
        unique_id=gpu.unique_id,
        # ROCr sizes its queues and its scratch memory by the rest.
        array_count=8,
        simd_arrays_per_engine=2,
        cu_per_simd_array=10,
        simd_id_base=first_simd,
        simd_per_cu=4 if cdna else 2,
        max_waves_per_simd=8 if cdna else 16,
        wave_front_size=64 if cdna else 32,
        max_slots_scratch_cu=32,
        lds_size_in_kb=64,
        caches_count=len(cache_kib),
        io_links_count=1,
        num_xcc=1,
        num_cp_queues=24,
        num_sdma_engines=2,
        num_sdma_queues_per_engine=8,
        fw_version=600,
        sdma_fw_version=80,
        max_engine_clk_fcompute=2000,
        capability=2 << 12,  # the kind of doorbell that every GPU since gfx9 has
    )
    for index, (level, size) in enumerate(cache_kib.items()):
        _write_properties(
            folder / f"caches/{index}",
            processor_id_low=first_simd,
            level=level,
            size=size,
            cache_line_size=64,
            type=9,  # data, on a GPU
            sibling_map=1,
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
        device=f"{gpu.pci_id:#06x}",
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
    if not gpu.vram:  # an MI300A, on Linux 7.2
        for counter in folder.glob("mem_info_*vram_*"):
            counter.unlink()
    if gpu.arch == "gfx942":
        _write(folder, current_compute_partition="CPX" if gpu.partitions > 1 else "SPX")
