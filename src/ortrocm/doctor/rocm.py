"""The ROCm installations on this machine: AMD's packages, pip's, the distribution's, PyTorch's."""

import contextlib
import functools
import glob
import importlib.metadata
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ortrocm.doctor import shell
from ortrocm.doctor.releases import Release
from ortrocm.hardware import sysfs

_SYSTEM_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")
# From 7.14 AMD's packages install under core; see releases.AMD_PAGE for those that pip installs.
_ROOTS = ("/opt/rocm/core", "/opt/rocm", "/opt/rocm/core-*", "/opt/rocm-*")
_BY_PIP = ("_rocm_sdk_*/lib", "_rocm_sdk_core/lib/rocm_sysdeps/lib", "migraphx_libs")
_HIP_OF_ROCM_10_0 = (7, 15)  # `hipconfig --version`, in AMD's image of 10.0.0


@dataclass(frozen=True)
class Rocm:
    origin: Literal["AMD", "pip", "distribution", "PyTorch"]
    release: Release | None
    folders: tuple[str, ...]


def installations() -> list[Rocm]:
    """First the one that the user most likely means."""
    named = [root for name in ("ROCM_PATH", "ROCM_HOME") if (root := os.environ.get(name))]
    on_path = [rocm for folder in shell.search_path() for rocm in _in_folder(folder)]
    usual = [root for pattern in _ROOTS for root in sorted(glob.glob(pattern), reverse=True)]
    found = [
        *on_path,
        *_under(named),
        *_in_site_packages("pip", "rocm-sdk-core", r"^([\d.]+)", _BY_PIP),
        *_under(usual),
        *(rocm for folder in system_folders() for rocm in _in_folder(folder)),
        *_in_site_packages("PyTorch", "torch", r"\+rocm([\d.]+)", ("torch/lib",)),
    ]
    return list(dict.fromkeys(found))


def current() -> Rocm | None:
    return next((rocm for rocm in installations() if rocm.release), None)


def folders() -> list[str]:
    return list(dict.fromkeys(folder for rocm in installations() for folder in rocm.folders))


def parse_release(text: str, pattern: str = r"^([\d.]+)") -> Release | None:
    match = re.search(pattern, text)
    release = tuple(map(int, re.findall(r"\d+", match[1])[:3])) if match else ()
    return release if len(release) > 1 else None


def version_of(distribution: str) -> str:
    """Empty if it is not installed."""
    with contextlib.suppress(importlib.metadata.PackageNotFoundError, KeyError):
        return importlib.metadata.version(distribution) or ""
    return ""


@functools.cache
def system_folders() -> tuple[str, ...]:
    try:
        cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        cache = b""
    paths = re.findall(r"\(libc6,(?!x32).*\) => (.*)", os.fsdecode(cache))
    return tuple(dict.fromkeys([*map(os.path.dirname, paths), *_SYSTEM_FOLDERS]))


def _under(roots: list[str]) -> Iterator[Rocm]:
    for root in roots:
        if os.path.isdir(f"{root}/lib"):
            texts = (sysfs.optional_text(f"{root}{sub}/.info/version") for sub in ("", "/core"))
            release = next(filter(None, map(parse_release, texts)), _by_hip(f"{root}/lib"))
            places = (f"{root}/lib", f"{root}/lib/migraphx/lib")
            yield Rocm("AMD", release, tuple(filter(os.path.isdir, places)))


def _in_folder(folder: str) -> Iterator[Rocm]:
    """A folder that the loader searches is a ROCm if it has HIP."""
    root = os.path.dirname(os.path.normpath(folder))
    if not _hips(folder) or os.path.dirname(root) in sys.path:  # pip's and PyTorch's come apart
        return
    if os.path.exists(f"{root}/.info/version"):
        yield from _under([root])
    elif release := _by_hip(folder):
        yield Rocm("distribution", release, (folder,))


def _hips(folder: str) -> list[str]:
    return glob.glob(f"{glob.escape(folder)}/libamdhip64.so*")


def _by_hip(folder: str) -> Release | None:
    """HIP's file name has ROCm's release up to 7.14, and then counts on by itself."""
    versions = (parse_release(hip, r"\.so\.([\d.]+)[^/]*$") or () for hip in _hips(folder))
    hip = max(versions, default=())[:2]
    if hip < _HIP_OF_ROCM_10_0:
        return hip or None
    return (10, 0) if hip == _HIP_OF_ROCM_10_0 else (10,)


def _in_site_packages(
    origin: Literal["pip", "PyTorch"], distribution: str, tag: str, patterns: tuple[str, ...]
) -> Iterator[Rocm]:
    sites = map(glob.escape, filter(None, sys.path))
    places = [p for site in sites for each in patterns for p in sorted(glob.glob(f"{site}/{each}"))]
    if origin == "PyTorch":
        places = list(filter(_hips, places))
    if places:
        yield Rocm(origin, parse_release(version_of(distribution), tag), tuple(places))
