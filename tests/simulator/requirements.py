"""Whether this machine can simulate a host, and if not, what to do about it."""

import functools
import platform
import shutil
import subprocess
from pathlib import Path

X86_64 = platform.machine() == "x86_64"
# Each kernel setting that can forbid user namespaces: the value that does, and one that does not.
_SETTINGS = {
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),  # Ubuntu 24.04 and later
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "user.max_user_namespaces": ("0", "15000"),
}
_IN_A_CONTAINER = (
    "In Docker, start the container with "
    "`--security-opt seccomp=unconfined --security-opt apparmor=unconfined`."
)


@functools.cache
def unavailable():
    """Why this machine cannot simulate a host, or None."""
    if not X86_64:
        return "The simulator needs x86-64."
    if not all(map(shutil.which, ("unshare", "setpriv", "mount"))):
        return "The simulator needs unshare, setpriv and mount. Install util-linux."
    trial = ["unshare", "-Urm", "mount", "-t", "tmpfs", "tmpfs", "/dev"]
    if subprocess.run(trial, capture_output=True).returncode != 0:
        return f"The simulator needs user namespaces, which this machine forbids. {_fix()}"
    return None


def _fix():
    for name, (forbids, allows) in _SETTINGS.items():
        setting = Path("/proc/sys", *name.split("."))
        if setting.exists() and setting.read_text().strip() == forbids:
            return f"Allow them with `sudo sysctl -w {name}={allows}`."
    return _IN_A_CONTAINER
