"""HIP in this process: which copy it is, and whether it has started."""

import contextlib
import functools
import os
import re

from ortrocm import _native
from ortrocm.hardware import libraries

DXG, DXG_DETECTION = "/dev/dxg", "HSA_ENABLE_DXG_DETECTION"
FORKED = (
    "this process was forked after HIP had started in its parent, and HIP does not survive that"
)
FORK_ADVICE = "Fork before the first session, or use the spawn or forkserver start method."

_listed: list[_native.HipDevice] | None = None
_forked = False


def library() -> _native.Hip:
    """Loads HIP without starting it."""
    return _open(libraries.candidates(libraries.HIP))


def start() -> list[_native.HipDevice]:
    """HIP's own list of devices, which never changes once it is made."""
    global _listed
    if _listed is None:
        if _forked:
            raise _native.Failure(FORKED)
        _listed = library().devices()
    return _listed


def listed() -> bool:
    return _listed is not None


def forked() -> bool:
    return _forked


def started() -> bool:
    """Whether anyone in this process has started HIP, which then keeps its device file open."""
    return listed() or (bool(libraries.loaded(libraries.HIP)) and _has_device_file_open())


def version() -> tuple[int, int] | None:
    """From the file name of the copy that would be loaded, where it tells."""
    search_path = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    folders = [*search_path, "/usr/lib/x86_64-linux-gnu", "/usr/lib64"]
    for candidate in libraries.candidates(libraries.HIP):
        for path in (os.path.join(folder, candidate) for folder in folders):
            if os.path.exists(path):
                match = re.search(r"\.so\.(\d+)\.(\d+)", os.path.realpath(path))
                return (int(match[1]), int(match[2])) if match else None
    return None


@functools.cache
def _open(candidates: tuple[str, ...]) -> _native.Hip:
    return _native.Hip(candidates)


def _has_device_file_open() -> bool:
    with contextlib.suppress(OSError):
        for descriptor in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/self/fd/{descriptor}") in ("/dev/kfd", DXG):
                    return True
    return False


def _is_mapped() -> bool:
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        return f"/{libraries.HIP}".encode() in mappings.read()
    return False


def _after_fork() -> None:
    """It asks the kernel and not the loader, whose lock a thread of the parent may have held."""
    global _forked
    _forked = listed() or (_is_mapped() and _has_device_file_open())


os.register_at_fork(after_in_child=_after_fork)
