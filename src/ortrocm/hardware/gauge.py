"""Chooses the kernel counters that describe a GPU's memory."""

import contextlib
import functools
import re

from ortrocm._native import Ceiling, Counter, Failure, Gauge
from ortrocm.hardware import sysfs
from ortrocm.hardware.topology import KFD, Node, installed_ram

_NO_CAP = 2**62
_MEMINFO, _MOUNTS = "/proc/meminfo", "/proc/self/mountinfo"
_ZFS_CACHE = "/proc/spl/kstat/zfs/arcstats"


@functools.cache
def gauge_of(node: Node) -> Gauge:
    """Its files stay open, so each later reading is one pread per counter."""
    used = Counter(f"{node.card}/mem_info_{'gtt' if node.uses_gtt else 'vram'}_used")
    ceilings, largest_total = [], _NO_CAP
    if node.partition is not None:
        # The card's counter covers all partitions. KFD's counters per process do not.
        if not node.uses_gtt:
            ceilings.append(Ceiling(node.vram, plus=[], minus=[used]))
        used = Counter(f"{KFD}/proc/*/vram_{node.gpu_id}")
    if node.uses_gtt:
        # The kernel does not charge this memory to a cgroup, so a container's limit is no bound.
        ram, available = _host_memory()
        largest_total = ram or _NO_CAP
        ceilings += available
    elif node.integrated and sysfs.optional_number(f"{node.card}/mem_info_gtt_total") == node.size:
        # With a pool as large as the carve-out, nothing tells which the kernel allocates from.
        both = [used, Counter(f"{node.card}/mem_info_gtt_used")]
        ceilings.append(Ceiling(node.size, plus=[], minus=both))
    size = min(node.size, largest_total)
    return Gauge(size, used, largest_total, list(filter(_readable, ceilings)))


def utilization(node: Node) -> float | None:
    """From 0 to 1, for the whole card. A sleeping GPU, and some APUs, do not say."""
    percent = sysfs.optional_number(f"{node.card}/gpu_busy_percent")
    return percent / 100 if percent is not None and percent <= 100 else None


def _host_memory() -> tuple[int, list[Ceiling]]:
    """The machine's RAM, and how much of it the kernel could still hand out."""
    # lxcfs puts the container's own figures in the place of the machine's.
    with contextlib.suppress(OSError), open(_MOUNTS, errors="replace") as mounts:
        if any(f" {_MEMINFO} " in mount and "lxcfs" in mount for mount in mounts):
            return installed_ram(), []
    plus, minus = [Counter(_MEMINFO, "MemAvailable:")], []
    # ZFS gives its cache back down to c_min, which MemAvailable does not know. A row of its
    # statistics is a name, a type and the value.
    rows = re.findall(r"^((size|c_min) +\d+) ", sysfs.optional_text(_ZFS_CACHE), re.MULTILINE)
    cache = {name: Counter(_ZFS_CACHE, start) for start, name in rows}
    if len(cache) == 2 and all(map(_readable, cache.values())):
        plus.append(cache["size"])
        minus.append(cache["c_min"])
    total = Counter(_MEMINFO, "MemTotal:")
    return total.read() if _readable(total) else 0, [Ceiling(0, plus=plus, minus=minus)]


def _readable(source: Counter | Ceiling) -> bool:
    try:
        source.read()
    except Failure:
        return False
    return True
