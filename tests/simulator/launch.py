"""Runs a command on a simulated host: in a mount namespace, with the host's /sys and /dev."""

import contextlib
import os
import re
import shlex
import sys
import tempfile
from pathlib import Path

from . import parts
from .build import stand_ins
from .driver import STATE_FILE, initial_state
from .hosts import HOSTS
from .kernel.build import kernel_driver, link_libraries
from .requirements import unavailable
from .rocm7 import stack
from .tree import write_tree

# Capabilities are dropped last, so that file permissions count as they do for an ordinary user.
_ENTER = """
set -e
root=$1 shm_options=$2 set_up=$3; shift 3
eval "$set_up"
mount --rbind /sys/devices/system "$root/sys/devices/system"
for node in null zero full random urandom; do
    : > "$root/dev/$node"; mount --bind "/dev/$node" "$root/dev/$node"
done
ln -s /proc/self/fd "$root/dev/fd"
mount -t tmpfs -o "$shm_options" tmpfs "$root/dev/shm"
[ ! -e "$root/meminfo" ] || mount --bind "$root/meminfo" /proc/meminfo
mount --rbind "$root/sys" /sys
mount --rbind "$root/dev" /dev
exec setpriv --securebits +noroot --bounding-set -all --inh-caps -all "$@"
"""
# `ip link set lo up`, for machines without iproute2: SIOCSIFFLAGS, with IFF_UP.
_LOOPBACK_UP = """
import fcntl, socket, struct
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
"""
# The interface of Linux 6.12.
NEWEST_KFD = "1.17"


@contextlib.contextmanager
def simulated(
    host,
    command,
    *,
    env=None,
    libraries=(),
    hip=True,
    real_hip=False,
    rocm7=None,
    kfd=None,
    shm="rw",
    meminfo=False,
    offline=False,
):
    """Yields the arguments for `subprocess` that run `command` on the named host.

    The host has the stand-ins and the real rocm_smi, unless `hip=False` leaves all of ROCm out.
    `libraries` are folders searched before those.
    `real_hip=True` gives it AMD's HIP, on a kernel driver with the interface `kfd`, such as "1.8".
    `rocm7` gives it AMD's whole ROCm 7 on that driver, and names MIGraphX's `stack.TARGETS`.
    `shm` holds mount options for /dev/shm, and `meminfo=True` makes /proc/meminfo writable.
    `offline=True` gives the host a network of its own, with loopback alone.
    """
    if reason := unavailable():
        raise RuntimeError(reason)
    if rocm7 and (real_hip or kfd):
        raise ValueError("`rocm7` brings its own HIP, whose ROCr aborts on an old `kfd`.")
    if kfd and not real_hip:
        raise ValueError("Only the real HIP runs on a kernel driver, so `kfd` needs `real_hip`.")
    set_up = [shlex.join([sys.executable, "-c", _LOOPBACK_UP])] if offline else []
    set_up += [stack.overlays()] if rocm7 else []
    with tempfile.TemporaryDirectory(prefix="host-") as folder:
        root = Path(folder)
        write_tree(HOSTS[host], root)
        (root / STATE_FILE.relative_to("/")).write_bytes(initial_state(HOSTS[host]))
        if meminfo:
            (root / "meminfo").write_text(Path("/proc/meminfo").read_text())
        if rocm7:
            rocm = stack.search_path(rocm7)
        else:
            rocm = [link_libraries(root / "lib") if real_hip else stand_ins()]
        search_path = [*libraries, *([*rocm, parts.rocm_smi().parent] if hip else [])]
        environment = {
            **{name: value for name, value in os.environ.items() if not _is_setting(name)},
            # Each host has a compile cache of its own. Downloaded models stay where they are.
            "XDG_CACHE_HOME": str(root / "cache"),
            "HF_HOME": os.environ.get("HF_HOME") or str(_cache_home() / "huggingface"),
            "LD_LIBRARY_PATH": ":".join(map(str, search_path)),
            "ROCM_PARTS": str(parts.FOLDER),
            "SIMULATED_HOST": host,
            "SIMULATOR_LIBRARIES": str(rocm[0]),
            **(_kernel_driver_variables(kfd or NEWEST_KFD) if real_hip or rocm7 else {}),
            **(stack.variables(rocm7, root) if rocm7 else {}),
            **(env or {}),
        }
        namespaces = "-Urmn" if offline else "-Urm"
        enter = ["unshare", namespaces, "sh", "-c", _ENTER, "sh", folder, shm, "\n".join(set_up)]
        yield {"args": [*enter, *command], "env": environment}


def _kernel_driver_variables(version):
    if not (match := re.fullmatch(r"1\.(\d+)", version)):
        raise ValueError(f"{version!r} is not a version of the KFD interface, such as 1.8.")
    return {"LD_PRELOAD": str(kernel_driver()), "SIMULATED_KFD_MINOR": match[1]}


def _cache_home():
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def _is_setting(name):
    prefixes = ("ORTROCM_", "ROCM_", "HSA_", "ORT_MIGRAPHX_")
    return name.startswith(prefixes) or name.endswith("_VISIBLE_DEVICES")
