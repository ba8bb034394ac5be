"""Checks that HIP can use the memory that the BIOS has set aside for an APU.

An APU has two pools: the carve-out, and system memory (GTT). The kernel gives HIP one of them, and
that can be the smaller (amdgpu_amdkfd_get_local_mem_info; ROCm/legacy-rocm-build issue 5444).
"""

import mmap

from ortrocm.doctor.finding import WARNING, Finding, lines
from ortrocm.hardware import sysfs
from ortrocm.hardware.topology import Node, Topology
from ortrocm.sizes import format_size

_TOLERANCE = 0.9  # the driver's own reserves take less than the rest


def check(topology: Topology) -> list[Finding]:
    apus = (node for node in topology.nodes if node.uses_gtt and node.partition is None)
    return [_finding(node) for node in apus if node.size < _TOLERANCE * node.vram]


def _finding(node: Node) -> Finding:
    if (sysfs.optional_number(f"{node.card}/mem_info_gtt_total") or 0) > node.vram:
        cause = "Since amdgpu.gttsize is above the carve-out, the kernel takes system memory"
        remedy = "take amdgpu.gttsize out of the kernel's options"
    else:
        cause = "Drivers from before Linux 6.15 give an APU system memory"
        remedy = "move to Linux 6.15 or later, with its own amdgpu driver"
    return Finding(
        "memory",
        WARNING,
        lines(
            f"{node.name} at {node.pci_address} has {format_size(node.vram)} set aside in the "
            f"BIOS, but HIP sees {format_size(node.size)}.",
            f"{cause}, up to ttm.pages_limit, and the carve-out stays unused.",
        ),
        lines(
            f"# On the host: {remedy}, and reboot.",
            "# Or set the BIOS's carve-out to its smallest, and boot with "
            f"ttm.pages_limit={node.vram // mmap.PAGESIZE}.",
        ),
    )
