"""Chooses the kernel counters that describe a GPU's memory."""

import functools
from collections.abc import Iterator
from pathlib import PurePosixPath

from ortrocm._native import Ceiling, Counter, Failure, Gauge
from ortrocm.hardware import sysfs
from ortrocm.hardware.topology import KFD, Node

_NO_CAP = 2**62  # cgroup v1 spells "no limit" as a number above this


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
        ceilings.append(Ceiling(0, plus=[Counter("/proc/meminfo", "MemAvailable:")], minus=[]))
        for limit, ceiling in _cgroup_ceilings():
            largest_total = min(largest_total, limit)
            ceilings.append(ceiling)
    return Gauge(node.size, used, largest_total, list(filter(_readable, ceilings)))


def utilization(node: Node) -> float | None:
    """From 0 to 1, for the whole card. A sleeping GPU, and some APUs, do not say."""
    percent = sysfs.optional_number(f"{node.card}/gpu_busy_percent")
    return percent / 100 if percent is not None and percent <= 100 else None


def _cgroup_ceilings() -> Iterator[tuple[int, Ceiling]]:
    """The room under each memory limit above this process. Idle page cache counts as room."""
    for line in sysfs.optional_text("/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, files = "/sys/fs/cgroup", ("memory.max", "memory.current", "inactive_file")
        elif "memory" in controllers.split(","):
            root = "/sys/fs/cgroup/memory"
            files = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
        else:
            continue
        for group in (PurePosixPath(path), *PurePosixPath(path).parents):
            limit = sysfs.optional_number(f"{root}{group}/{files[0]}")
            if limit and limit < _NO_CAP:
                cache = Counter(f"{root}{group}/memory.stat", files[2])
                usage = Counter(f"{root}{group}/{files[1]}")
                yield limit, Ceiling(limit, plus=list(filter(_readable, [cache])), minus=[usage])


def _readable(source: Counter | Ceiling) -> bool:
    try:
        source.read()
    except Failure:
        return False
    return True
