"""Runs a command on a simulated host: in a mount namespace, with the host's /sys and /dev."""

import contextlib
import functools
import os
import platform
import subprocess
import tempfile
from pathlib import Path

from .build import stand_ins
from .driver import STATE_FILE, initial_state
from .hosts import HOSTS
from .tree import write_tree

# Capabilities are dropped last, so that file permissions count as they do for an ordinary user.
_ENTER = """
set -e
root=$1 shm_options=$2 namespaces=$3; shift 3
case $namespaces in *n) PATH=$PATH:/usr/sbin:/sbin ip link set lo up;; esac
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


@functools.cache
def unavailable():
    """Why this machine cannot simulate a host, or None."""
    if platform.machine() != "x86_64":
        return "the simulator needs x86-64"
    try:
        subprocess.run(["unshare", "-Urm", "setpriv", "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return "the simulator needs user namespaces, and unshare and setpriv from util-linux"
    return None


@contextlib.contextmanager
def simulated(
    host, command, *, env=None, libraries=(), hip=True, shm="rw", meminfo=False, offline=False
):
    """Yields the arguments for `subprocess` that run `command` on the named host.

    `libraries` are folders searched before the stand-ins; `hip=False` leaves the stand-ins out.
    `shm` holds mount options for /dev/shm, and `meminfo=True` makes /proc/meminfo writable.
    `offline=True` gives the host a network of its own, with loopback alone.
    """
    with tempfile.TemporaryDirectory(prefix="host-") as folder:
        root = Path(folder)
        write_tree(HOSTS[host], root)
        (root / STATE_FILE.relative_to("/")).write_bytes(initial_state(HOSTS[host]))
        if meminfo:
            (root / "meminfo").write_text(Path("/proc/meminfo").read_text())
        environment = {
            **{name: value for name, value in os.environ.items() if not _is_setting(name)},
            "LD_LIBRARY_PATH": ":".join(map(str, [*libraries, *([stand_ins()] if hip else [])])),
            "SIMULATED_HOST": host,
            "SIMULATOR_LIBRARIES": str(stand_ins()),
            **(env or {}),
        }
        namespaces = "-Urmn" if offline else "-Urm"
        enter = ["unshare", namespaces, "sh", "-c", _ENTER, "sh", folder, shm, namespaces]
        yield {"args": [*enter, *command], "env": environment}


def _is_setting(name):
    return name.startswith(("ORTROCM_", "ROCM_", "HSA_")) or name.endswith("_VISIBLE_DEVICES")
