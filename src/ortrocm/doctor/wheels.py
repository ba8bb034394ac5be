"""Which ONNX Runtime is installed, which one fits this machine, and the commands between them."""

import importlib.metadata
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from ortrocm import installation
from ortrocm.doctor import releases, rocm
from ortrocm.doctor.finding import lines
from ortrocm.doctor.releases import MIGRAPHX, PLUGIN, ROCM, STOCK, Release, Wheel, dotted
from ortrocm.doctor.shell import pip
from ortrocm.hardware import libraries

PYTHON = "{}.{}".format(*sys.version_info)
_WITH_NO_ROCM = (7, 2)  # the release whose wheels serve the most Pythons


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


def plugin() -> Path | None:
    found = installation.plugin()
    return found.library if found else None


def rocm_release() -> Release | None:
    found = rocm.current()
    return found.release if found else None


def providers() -> list[Path]:
    """The libraries that a session would load. A provider that is built in goes before a plugin."""
    library = plugin()
    return installation.provider_libraries() or ([library] if library else [])


def built_for() -> Release | None:
    """The ROCm of the installed provider, by its version's tag or the folder that it searches."""
    built_in = installation.provider_libraries()
    hints = [owner.version for owner in owners()] if built_in else [rocm.version_of(PLUGIN)]
    for linkage in map(libraries.read_linkage, built_in):
        hints += [*linkage.runpath, *linkage.rpath]
    return rocm.parse_release(" ".join(hints), r"(?:\+rocm|/opt/rocm-)([\d.]+)")


def mismatch() -> str:
    """Says so if the provider is known to be for another ROCm than the one that is here."""
    wanted, found = built_for(), rocm_release()
    if not wanted or not found or wanted[: len(found[:2])] == found[:2]:
        return ""
    return f"The provider was built for ROCm {dotted(wanted)}, and {_rocm_here()} is here."


def fitting(release: Release, name: str | None = None) -> Wheel | None:
    glibc = rocm.parse_release(platform.libc_ver()[1]) or (0,)
    rows = releases.published_for(release)
    rows = [w for w in rows if PYTHON in w.pythons and glibc >= w.glibc and name in (None, w.name)]
    installed = [owner.name for owner in owners()]
    return min(rows, key=lambda wheel: wheel.name not in installed, default=None)


def numpy_for(version: str) -> str:
    release = rocm.parse_release(version)
    return "numpy<2" if release and release < releases.FIRST_FOR_NUMPY_2 else "numpy"


def replacement(name: str | None = None) -> str:
    """Leaves one sound ONNX Runtime that fits. It removes nothing unless there is such a one."""
    release = rocm_release()
    wheel = fitting(release, name) if release else None
    if wheel and wheel.name == PLUGIN:
        remark = f"# {_rocm_here()} needs {wheel}, over the stock {STOCK}."
        current = rocm.version_of(PLUGIN) == wheel.version and plugin()
        return lines(remark, _stock(), "" if current else pip("install", *wheel.arguments))
    if plugin() and not (wheel and installation.provider_libraries()):
        advice = f"# The plugin needs ROCm {dotted(built_for() or (10,))}: {releases.ROCM_GUIDE}"
        return lines(advice if mismatch() or not release else "", _stock()) or advice
    if release and not wheel:
        return _none_fits(release, name)
    if wheel:
        return lines(f"# {_rocm_here()} needs {wheel}.", _install(wheel))
    release = built_for() or _WITH_NO_ROCM
    if not (wheel := fitting(release, name)):
        return _none_fits(release, name)
    advice = f"# No ROCm of a known release is here. Install {dotted(release[:2])}:"
    stock = _stock() if wheel.name == PLUGIN else None
    commands = _install(wheel) if stock is None else lines(stock, pip("install", *wheel.arguments))
    return lines(f"{advice} {releases.ROCM_GUIDE}", commands)


def _rocm_here() -> str:
    found = rocm.current()
    of_pytorch = found is not None and found.origin == "PyTorch"
    return "PyTorch's " * of_pytorch + f"ROCm {dotted(rocm_release() or ())}"


def _install(wheel: Wheel) -> str:
    installed = dict.fromkeys(owner.name for owner in owners())
    numpy, present = numpy_for(wheel.version), rocm.parse_release(rocm.version_of("numpy"))
    lacks_numpy = not present or (numpy != "numpy" and present >= (2,))
    return lines(
        pip("uninstall", *installed) if installed else "",
        pip("install", *wheel.arguments),
        pip("install", numpy) if lacks_numpy else "",
    )


def _stock() -> str:
    """What it takes to put a sound stock ONNX Runtime under the plugin, if anything."""
    installed = owners()
    others = dict.fromkeys(owner.name for owner in installed if owner.name != STOCK)
    recent = [
        owner
        for owner in installed
        if owner.name == STOCK
        and (rocm.parse_release(owner.version) or ()) >= releases.STOCK_FOR_PLUGIN
    ]
    if not recent:
        restore = pip("install", f"{STOCK}=={dotted(releases.STOCK_FOR_PLUGIN)}")
    elif others or lost_files(recent[0]):
        version = recent[0].version
        restore = pip("install", "--force-reinstall", "--no-deps", f"{STOCK}=={version}")
    else:
        restore = ""
    return lines(pip("uninstall", *others) if others else "", restore)


def lost_files(owner: Owner) -> list[str]:
    return [name for name in owner.files if not os.path.exists(f"{owner.site}/{name}")]


def _none_fits(release: Release, name: str | None) -> str:
    rows = [wheel for wheel in releases.published_for(release) if name in (None, wheel.name)]
    here = f"ROCm {dotted(release)}"
    if not rows:
        known = ", ".join(dict.fromkeys(dotted(wheel.rocm[:2]) for wheel in releases.WHEELS))
        return lines(
            f"# The doctor knows no {name or 'ONNX Runtime'} wheel for {here}, only for {known}.",
            f"# AMD lists any newer one at {releases.AMD_PAGE}",
        )
    wheel = min(rows, key=lambda wheel: wheel.glibc)
    serving = (w for w in releases.WHEELS if PYTHON in w.pythons and w.name in (ROCM, MIGRAPHX))
    other = ", ".join(dict.fromkeys(dotted(w.rocm[:2]) for w in serving if w not in rows))
    libc = " ".join(platform.libc_ver()).strip() or "this C library"
    return lines(
        f"# There is no wheel for {here} and Python {PYTHON}, with {libc}. There is {wheel},",
        f"# for Python {' and '.join(wheel.pythons)}, with glibc {dotted(wheel.glibc)} or later.",
        "# Install ortrocm in an environment of such a Python, and run the doctor there.",
        f"# Or keep this Python, and move to ROCm {other}." if other else "",
    )
