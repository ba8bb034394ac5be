"""The GPUs that the kernel's KFD driver lists, whether or not this process may use them."""

import functools
import os
import re
from dataclasses import dataclass

from ortrocm.hardware import sysfs

KFD = "/sys/class/kfd/kfd"
NO_UUID = "GPU-XX"

_SYSTEM_HEAPS, _VRAM_HEAPS = (0,), (1, 2)
_NAME_TABLES = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
# KFD has no flag for an APU, and before Linux 6.10 its memory looks like a small card's.
_APU_ARCH = re.compile(r"gfx(90[29c]|1013|103[3567]|1103|11[57].)")


@dataclass(frozen=True)
class Node:
    """One GPU, or one partition of an MI300."""

    pci_address: str  # as HIP reports it
    uuid: str
    name: str
    arch: str
    integrated: bool
    number: int  # KFD's, which counts CPUs too
    gpu_id: int
    render_minor: int
    card: str  # the sysfs folder with the whole card's counters
    size: int  # of the memory that hipMalloc draws on
    vram: int  # of the whole card
    partition: int | None

    @property
    def uses_gtt(self) -> bool:
        """Whether an APU's allocations come from the shared pool and not the carve-out.

        KFD shows the size of the one that the kernel chose, which may be the smaller.
        """
        return self.integrated and self.size != self.vram

    @property
    def key(self) -> str:
        return self.pci_address + ("" if self.partition is None else f"p{self.partition}")

    @property
    def render_node(self) -> str:
        return f"/dev/dri/renderD{self.render_minor}"


@dataclass(frozen=True)
class Topology:
    nodes: tuple[Node, ...]
    denied: int  # nodes that a device cgroup does not let this process read


def read_topology() -> Topology:
    nodes, denied = [], 0
    for folder in sysfs.numbered_folders(f"{KFD}/topology/nodes"):
        try:
            fields = sysfs.properties(sysfs.read_text(f"{folder}/properties"))
        except OSError:
            denied += 1
            continue
        if fields.get("simd_count"):
            nodes.append(_read_node(folder, fields))
    return Topology(tuple(nodes), denied)


def installed_ram() -> int:
    """The whole machine's, which no container hides. It is 0 if KFD does not say."""
    folders = sysfs.numbered_folders(f"{KFD}/topology/nodes")
    return sum(_bank_size(folder, _SYSTEM_HEAPS) for folder in folders)


def pci_id(address: str) -> int:
    """A PCI address in the packed form that rocm_smi and amdsmi use."""
    domain, bus, device, function = (int(part, 16) for part in address.replace(".", ":").split(":"))
    return domain << 32 | bus << 8 | device << 3 | function


def _read_node(folder: str, fields: dict[str, int]) -> Node:
    location, minor = fields.get("location_id", 0), fields.get("drm_render_minor", 0)
    slot = f"{fields.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 0x1F:02x}"
    card = f"/sys/class/drm/renderD{minor}/device"
    # Every partition but the first has a platform device, which has no counters.
    secondary = os.path.exists(card) and not os.path.exists(f"{card}/vendor")
    if secondary:
        card = f"/sys/bus/pci/devices/{slot}.0"
    vram = sysfs.optional_number(f"{card}/mem_info_vram_total")
    size = _bank_size(folder, _VRAM_HEAPS) or vram or 0
    mode = sysfs.optional_text(f"{card}/current_compute_partition")
    partitioned = secondary or mode in ("DPX", "TPX", "QPX", "CPX")
    version, unique_id = fields.get("gfx_target_version", 0), fields.get("unique_id", 0)
    arch = f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}"
    # An MI300A shares its target with the MI300X, but has no VRAM, and on Linux 7.2 no such file.
    if vram is None and arch == "gfx942" and os.path.exists(f"{card}/mem_info_gtt_total"):
        vram = 0
    return Node(
        pci_address=f"{slot}.{location & 7}",
        uuid=f"GPU-{unique_id:016x}" if unique_id else NO_UUID,
        name=_name(card) or f"AMD GPU {arch}",
        arch=arch,
        integrated=bool(_APU_ARCH.fullmatch(arch)) or (vram is not None and size > 1.5 * vram),
        number=int(os.path.basename(folder)),
        gpu_id=sysfs.optional_number(f"{folder}/gpu_id") or 0,
        render_minor=minor,
        card=card,
        size=size,
        vram=vram or 0,
        # Drivers put the partition in the function bits or in bits 31:28.
        partition=(location >> 28 or location & 7) if partitioned else None,
    )


def _bank_size(node_folder: str, heaps: tuple[int, ...]) -> int:
    banks = (
        sysfs.properties(sysfs.optional_text(f"{folder}/properties"))
        for folder in sysfs.numbered_folders(f"{node_folder}/mem_banks")
    )
    return sum(b.get("size_in_bytes", 0) for b in banks if b.get("heap_type") in heaps)


def _name(card: str) -> str:
    """Only server cards carry their name; libdrm's table has the others."""
    if name := sysfs.optional_text(f"{card}/product_name"):
        return name
    ids = (sysfs.optional_text(f"{card}/{file}")[2:].upper() for file in ("device", "revision"))
    return _marketing_names().get(tuple(ids), "")


@functools.cache
def _marketing_names() -> dict[tuple[str, ...], str]:
    table = next(filter(None, map(sysfs.optional_text, _NAME_TABLES)), "")
    rows = (line.split(",\t") for line in table.splitlines())
    return {(row[0], row[1]): row[2] for row in rows if len(row) == 3}
