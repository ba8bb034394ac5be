"""Finds the real ROCm libraries and headers that tests run against."""

import os
from pathlib import Path

_SYSTEM = ("/usr/lib", "/usr/lib/x86_64-linux-gnu", "/usr/lib64")
# `nox -s parts` installs these from conda-forge.
CONDA = Path(os.environ.get("ROCM_PARTS") or Path(__file__).parents[2] / "build" / "parts")


def system_library(pattern):
    return next((path for folder in _SYSTEM for path in sorted(Path(folder).glob(pattern))), None)


def rocm_smi(release):
    """The library of a release: "system", "5.7.1" or "7.0.2"; None if it is not installed."""
    if release == "system":
        return system_library("librocm_smi64.so.?")
    return next((CONDA / f"rocm-smi-{release}" / "lib").glob("librocm_smi64.so.?"), None)
