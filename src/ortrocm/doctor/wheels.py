"""Which ONNX Runtime wheel fits the installed ROCm, and the commands that install it."""

import importlib.metadata
import os
import re
import shlex
import sys
from dataclasses import dataclass

from ortrocm.doctor.finding import lines
from ortrocm.hardware import hip, libraries, sysfs

ROCM, MIGRAPHX = "onnxruntime-rocm", "onnxruntime-migraphx"

# AMD builds one wheel for each ROCm release.
_AMD_WHEELS = {
    (6, 0): (ROCM, "1.17"),
    (6, 1): (ROCM, "1.17"),
    (6, 2): (ROCM, "1.18"),
    (6, 3): (ROCM, "1.19"),
    (6, 4): (ROCM, "1.21"),
    (7, 0): (ROCM, "1.22"),
    (7, 1): (MIGRAPHX, "1.23"),
}
_AMD_INDEX = "https://repo.radeon.com/rocm/manylinux/rocm-rel-{}/"
_ON_PYPI = (7, 2)  # what both wheels there are built for


@dataclass(frozen=True)
class Owner:
    """A distribution that has installed files into an `onnxruntime` folder."""

    name: str
    version: str
    site: str
    files: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


def owners() -> list[Owner]:
    found = []
    for distribution in importlib.metadata.distributions():
        # `files` leaves out those that are gone, which are the ones to look for.
        record = distribution.read_text("RECORD") or ""
        files = tuple(re.findall(r"^onnxruntime/[^,]*\.(?:py|so)(?=,)", record, re.MULTILINE))
        if "onnxruntime/__init__.py" in files:
            # The record names its own folder, even where the metadata has been lost.
            info = re.search(r"^([^/]+)-([^/-]+)\.dist-info/RECORD,", record, re.MULTILINE)
            name, version = info.groups() if info else ("onnxruntime", "")
            name = name.lower().replace("_", "-")
            site = os.path.realpath(str(distribution.locate_file("")))
            found.append(Owner(name, version, site, files))
    return sorted(set(found), key=str)


def rocm_release() -> tuple[int, ...] | None:
    return amds_release() or hip.version()


def amds_release() -> tuple[int, ...] | None:
    """Of a ROCm from AMD's own packages, which keep to a folder of their own."""
    for folder in libraries.rocm_folders():
        text = sysfs.optional_text(f"{os.path.dirname(folder)}/.info/version")
        if match := re.match(r"(\d+)\.(\d+)\.(\d+)", text):
            return tuple(map(int, match.groups()))
    return None


def replacement(name: str | None = None) -> str:
    """Removes every ONNX Runtime and installs the one that fits."""
    pip = f"{shlex.quote(sys.executable)} -m pip"
    installed = list(dict.fromkeys(owner.name for owner in owners()))
    removal = f"{pip} uninstall -y {' '.join(installed)}" if installed else ""
    release = rocm_release()
    if release and release[:2] in _AMD_WHEELS:
        fitting, version = _AMD_WHEELS[release[0], release[1]]
        number = ".".join(map(str, release)).removesuffix(".0" if len(release) == 3 else "")
        if name in (None, fitting):
            return lines(
                f"# ROCm {number} needs AMD's {fitting} {version}.",
                removal,
                f"{pip} install --no-index --no-deps -f {_AMD_INDEX.format(number)} {fitting}",
                f"{pip} install numpy",
            )
    name = name or (ROCM if ROCM in installed else MIGRAPHX)
    wanted = "ROCm {}.{}".format(*_ON_PYPI)
    found = "ROCm {}.{}".format(*release) if release else "no ROCm"
    if found == wanted:
        remark = f"# {name} on PyPI fits this {wanted}."
    else:
        remark = f"# {name} on PyPI is built for {wanted}, and {found} is here. Install that first."
    return lines(remark, removal, f"{pip} install {name} numpy")
