"""Finds every library that a provider needs and the loader would not find.

The loader itself stops at the first.
"""

import contextlib
import functools
import glob
import os
import re
import subprocess
from pathlib import Path

from ortrocm import installation
from ortrocm.doctor import wheels
from ortrocm.doctor.finding import ERROR, Finding, lines
from ortrocm.hardware import libraries

_SYSTEM_FOLDERS = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")


def check() -> list[Finding]:
    findings = []
    for provider in installation.provider_libraries():
        if missing := _missing(provider):
            findings.append(_finding(provider, missing))
    return findings


def _missing(provider: Path) -> dict[str, Path]:
    """Each with the library that asks for it."""
    missing, seen = {}, {"libonnxruntime_providers_shared.so"}  # ONNX Runtime loads that first
    waiting: list[tuple[Path, tuple[str, ...]]] = [(provider, ())]
    for library, inherited in waiting:
        linkage = libraries.read_linkage(library)
        # Unlike RUNPATH, an RPATH also serves the libraries further down.
        folders = (*linkage.folders, *(() if linkage.runpath else inherited), *_system_folders())
        for soname in [name for name in linkage.needed if name not in seen]:
            seen.add(soname)
            paths = (Path(folder, soname) for folder in folders)
            if path := next((path for path in paths if os.path.exists(path)), None):
                waiting.append((path, (*linkage.rpath, *inherited)))
            else:
                missing[soname] = library
    return missing


def _finding(provider: Path, missing: dict[str, Path]) -> Finding:
    searched = [*libraries.read_linkage(provider).folders, *_system_folders()]
    folders = [*searched, *libraries.rocm_folders(), *sorted(glob.glob("/opt/rocm*/lib"))]
    # Beside AMD's ROCm, the distribution's own copy says nothing of the release.
    unrelated = _system_folders() if wheels.amds_release() else ()
    rows, off_path, mismatched = [], {}, False
    for soname, importer in missing.items():
        found = _versions(soname, folders)
        if soname in found:
            off_path[soname] = found[soname]
            state = f"found in {found[soname]}, where the loader does not look"
        else:
            mismatched = mismatched or any(folder not in unrelated for folder in found.values())
            state = "found " + (", ".join(f"{d}/{name}" for name, d in found.items()) or "none")
        asker = "" if importer == provider else f" (for {importer.name})"
        rows.append(f"  wants {soname}{asker}: {state}")

    fixes = []
    if off_path:
        path = ":".join(dict.fromkeys(off_path.values()))
        fixes += [f'export LD_LIBRARY_PATH="{path}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"']
    if mismatched:
        fixes += [wheels.replacement()]
    elif len(off_path) < len(missing):
        fixes += [
            "# Install ROCm's libraries from AMD's packages:",
            "sudo apt install rocm migraphx",
        ]
    cause = lines(f"{provider.name} cannot be loaded:", *rows)
    return Finding("libraries", ERROR, cause, lines(*fixes))


def _versions(soname: str, folders: list[str]) -> dict[str, str]:
    """The sonames that differ from this one at most in their number, each with its folder."""
    pattern = re.compile(re.escape(soname.partition(".so")[0]) + r"\.so\.\d+")
    found: dict[str, str] = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            for name in sorted(os.listdir(folder)):
                if name == soname or pattern.fullmatch(name):
                    found.setdefault(name, folder)
    return found


@functools.cache
def _system_folders() -> tuple[str, ...]:
    try:
        cache = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        cache = b""
    paths = re.findall(r"\(libc6,(?!x32).*\) => (.*)", os.fsdecode(cache))
    return tuple(dict.fromkeys([*map(os.path.dirname, paths), *_SYSTEM_FOLDERS]))
