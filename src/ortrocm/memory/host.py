"""How much of the host's memory optional work may take."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ortrocm.hardware import sysfs

_MEMINFO, _OWN_CGROUPS, _CGROUPS = "/proc/meminfo", "/proc/self/cgroup", "/sys/fs/cgroup"


class _Files(NamedTuple):
    limits: tuple[str, ...]
    usage: str
    reclaimable: str  # the row of memory.stat for file pages that the kernel drops first


# Past memory.high the kernel slows a cgroup down, and past memory.max it kills a process.
_V2 = _Files(("memory.max", "memory.high"), "memory.current", "inactive_file")
_V1 = _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file")


def spare_bytes() -> int:
    """The bytes of host memory that optional work may take now; 0 if nothing can be read.

    That is half of what both the machine and this process's cgroups have left. The other half is
    for the program itself, which the kernel would kill rather than refuse.
    """
    kibibytes = _row(_MEMINFO, "MemAvailable:")
    machine = [] if kibibytes is None else [kibibytes * 1024]
    return max(min([*machine, *_left_in_cgroups()], default=0), 0) // 2


def _left_in_cgroups() -> Iterator[int]:
    for folder, files in _cgroups():
        usage = sysfs.optional_number(f"{folder}/{files.usage}") or 0
        for name in files.limits:
            if (limit := sysfs.optional_number(f"{folder}/{name}")) is not None:  # or it is "max"
                yield limit - usage + (_row(f"{folder}/memory.stat", files.reclaimable) or 0)


def _cgroups() -> Iterator[tuple[Path, _Files]]:
    """This process's memory cgroup, and all above it, since their limits bind it too.

    A container without a cgroup namespace is told its path on the host, but has its own cgroup
    mounted as the root. The walk passes folders that do not exist, and ends at that one.
    """
    rows = re.findall(r"^\d+:([^:\n]*):/(.*)$", sysfs.optional_text(_OWN_CGROUPS), re.MULTILINE)
    for controllers, path in rows:
        if not controllers or "memory" in controllers.split(","):
            for folder in (Path(path), *Path(path).parents):
                yield Path(_CGROUPS, controllers, folder), _V1 if controllers else _V2


def _row(path: str, name: str) -> int | None:
    row = re.search(rf"^{name} +(\d+)", sysfs.optional_text(path), re.MULTILINE)
    return int(row[1]) if row else None
