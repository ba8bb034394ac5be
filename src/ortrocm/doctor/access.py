"""Checks that this process can open the driver's device files."""

import errno
import glob
import grp
import os
import pwd
import stat

from ortrocm.doctor.finding import ERROR, Finding, lines
from ortrocm.hardware import hip, sysfs
from ortrocm.hardware.discovery import PASSED_OVER, open_error
from ortrocm.hardware.topology import KFD, Topology

_KFD_NODE = "/dev/kfd"
_CONTAINER = lines(
    "# Start the container with the devices; on Kubernetes, request amd.com/gpu instead:",
    "docker run --device /dev/kfd --device /dev/dri ...",
)
_NOBODY = 65534  # how a user namespace shows a group that it does not map


def lists_no_gpu(topology: Topology) -> bool:
    return not (topology.nodes or topology.denied or os.path.exists(hip.DXG))


def check(topology: Topology) -> list[Finding]:
    if not topology.nodes and not topology.denied:
        return [_no_driver()] if lists_no_gpu(topology) else []
    paths = [_KFD_NODE, *(node.render_node for node in topology.nodes)]
    errors = {path: error for path in paths if (error := open_error(path))}
    if any(node.render_node not in errors for node in topology.nodes):
        errors = {p: e for p, e in errors.items() if p == _KFD_NODE or e.errno not in PASSED_OVER}
    by_answer: dict[tuple[str, str], list[str]] = {}
    for path, error in errors.items():
        by_answer.setdefault(_explain(path, error), []).append(path)
    if not topology.nodes:
        by_answer.setdefault(_DENIED, []).append(f"{topology.denied} GPU(s)")
    return [
        Finding("access", ERROR, f"{', '.join(names)}: {cause}", fix)
        for (cause, fix), names in by_answer.items()
    ]


def _no_driver() -> Finding:
    on_bus = glob.glob("/sys/bus/pci/devices/*")
    cards = list(filter(_is_amd_gpu, on_bus))
    if on_bus and not cards:
        fix = "# Installing ROCm does not help. A virtual machine must be given the PCI device."
        return Finding("access", ERROR, "This machine has no AMD GPU on its PCI bus.", fix)
    links = filter(os.path.islink, (f"{card}/driver" for card in cards))
    drivers = sorted({os.path.basename(os.readlink(link)) for link in links})
    if drivers and "amdgpu" not in drivers:
        cause = f"The AMD GPU is bound to {', '.join(drivers)}, and ROCm needs amdgpu."
        fix = lines("# See what binds it:", "grep -rE 'vfio|radeon' /etc/modprobe.d /proc/cmdline")
        return Finding("access", ERROR, cause, fix)
    if os.path.exists(KFD):
        cause = "The amdgpu driver is loaded, but lists no GPU that ROCm can use."
        return Finding("access", ERROR, cause, "sudo dmesg | grep -i -e amdgpu -e kfd")
    state = "present" if os.path.exists(_KFD_NODE) else "absent"
    cause = f"{_KFD_NODE} is {state} and the kernel lists no AMD GPU: amdgpu is not loaded."
    fix = lines("# On the host, if it has an AMD GPU:", "sudo modprobe amdgpu")
    return Finding("access", ERROR, cause, fix)


def _is_amd_gpu(device: str) -> bool:
    """The PCI classes are display controllers and, for an MI300, processing accelerators."""
    vendor, kind = (sysfs.optional_text(f"{device}/{name}") for name in ("vendor", "class"))
    return vendor == "0x1002" and kind.startswith(("0x03", "0x12"))


def _explain(path: str, error: OSError) -> tuple[str, str]:
    if error.errno == errno.ENOENT:
        return "absent, though the kernel lists a GPU. A container was not given it.", _CONTAINER
    if error.errno == errno.EPERM:
        return _DENIED
    if error.errno == errno.EACCES:
        return _wrong_group(path)
    return f"cannot be opened: {error.strerror}.", "sudo dmesg | grep -i -e amdgpu -e kfd"


def _wrong_group(path: str) -> tuple[str, str]:
    try:
        status = os.stat(path)
    except OSError:
        return "its folder cannot be entered.", f"sudo chmod 755 {os.path.dirname(path)}"
    gid, groups = status.st_gid, sorted({os.getegid(), *os.getgroups()})
    cause = (
        f"permission denied. It has gid {gid} and mode {stat.S_IMODE(status.st_mode):o}, and "
        f"this process has the gids {', '.join(map(str, groups))}."
    )
    if status.st_mode & 0o060 != 0o060:
        fix = f"sudo chgrp render {path} && sudo chmod 660 {path}"
        return cause, lines("# Its group may not read and write it. Check udev's rules:", fix)
    if gid == _NOBODY:
        return cause, "podman run --group-add keep-groups --device /dev/kfd --device /dev/dri ..."
    if gid in groups:
        fix = "sudo setsebool -P container_use_devices true"
        return cause, lines("# The group is right, so a security module refuses. For SELinux:", fix)
    if name := _joined_group(gid):
        return cause, lines(
            "# You joined that group after logging in. Log in again, or:", f"newgrp {name}"
        )
    return cause, lines(
        "# On the host, then log in again:",
        f'sudo usermod -aG {gid} "$USER"',
        "# Or start the container with the number, since its names for groups differ:",
        f"docker run --group-add {gid} --device /dev/kfd --device /dev/dri ...",
    )


def _joined_group(gid: int) -> str | None:
    try:
        group = grp.getgrgid(gid)
        return group.gr_name if pwd.getpwuid(os.geteuid()).pw_name in group.gr_mem else None
    except KeyError:
        return None


_DENIED = (
    "denied by the device cgroup, whatever the file's mode. Mounting it as a volume is not enough.",
    lines(_CONTAINER, "# Under Slurm, ask for --gres=gpu:1; in a systemd unit, set DeviceAllow."),
)
