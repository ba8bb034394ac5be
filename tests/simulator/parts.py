"""The real ROCm libraries, headers and tools that the tests use, fetched from conda-forge.

Each part has a folder of its own, filled when it is first needed. To fetch ahead of time:
python -m tests.simulator.parts [NAME...]
The part `rocm7` comes from Debian and takes 1.7 GB, so that command fetches it only by name.
"""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from .rocm7 import packages

CHECKOUT = Path(__file__).parents[2]
FOLDER = Path(os.environ.get("ROCM_PARTS") or CHECKOUT / "build" / "parts").resolve()
ROCM_SMI_RELEASES = ("5.7.1", "7.0.2")
SYSTEM_ROCM_SMI = "7.0.2"  # it has the soname that the ROCm provider asks for


def _packages(*specs):
    """A part that is a conda prefix, with these packages and all that they need."""

    async def install(folder):
        import rattler

        machine = rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], specs, virtual_packages=machine)
        await rattler.install(records, folder, cache_dir=FOLDER / "cache", show_progress=False)

    return install


def _files_of(spec, inner_folder):
    """A part that is one folder out of a package."""

    async def extract(folder):
        import rattler
        from rattler.package_streaming import PackageArchive

        (builds,) = await rattler.Gateway().query(
            ["conda-forge"], ["linux-64"], [spec], recursive=False
        )
        archive = await PackageArchive.from_url(rattler.Client(), builds[0].url)
        async for entry in archive.stream():
            if entry.is_file and (path := entry.name.partition(inner_folder)[2]):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                (folder / path).write_bytes(await entry.read())

    return extract


PARTS = {
    # The kernel driver needs a newer kfd_ioctl.h than Debian 12's. libdrm's headers come with HIP.
    "hip-6.3.3": _packages("hip-runtime-amd=6.3.3", "kernel-headers_linux-64=6.12"),
    # That package has no headers of HIP's own. Triton carries a copy of AMD's.
    "hip-headers": _files_of("triton=3.1.0", "/triton/backends/amd/include/"),
    **{f"rocm-smi-{release}": _packages(f"rocm-smi={release}") for release in ROCM_SMI_RELEASES},
    # For the stand-in plugin. AMD's asks for this version of the interface too.
    "onnxruntime-headers": _files_of("onnxruntime-cpp ==1.24.2 *_cpu", "onnxruntime/core/session/"),
    "actionlint": _packages("actionlint"),
}


def prefix(name):
    """Where a part is installed."""
    if not _receipt(name).exists():
        # rattler leaves threads running, which a process that forks should not have.
        command = [sys.executable, "-m", __spec__.name, name]
        environment = {**os.environ, "ROCM_PARTS": str(FOLDER)}
        subprocess.run(command, cwd=CHECKOUT, env=environment, check=True)
    return FOLDER / name


def hip():
    """The prefix of HIP and ROCr."""
    return prefix("hip-6.3.3")


def rocm7():
    """The root of Debian's ROCm 7. Raises `UnavailableError` if it cannot be had."""
    _fetch("rocm7")
    return FOLDER / "rocm7"


def rocm_smi(release="system"):
    """The library of a release. "system" is the one that every simulated host has."""
    folder = prefix(f"rocm-smi-{SYSTEM_ROCM_SMI if release == 'system' else release}") / "lib"
    return next(folder.glob("librocm_smi64.so.?"))


def _receipt(name):
    """Written last, so that an interrupted fetch starts again."""
    return FOLDER / name / "fetched"


def _fetch(name):
    if _receipt(name).exists():
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    with (FOLDER / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # pytest-xdist's workers all ask at once
        if not _receipt(name).exists():
            print(f"Fetching {name} into {FOLDER}", file=sys.stderr)
            shutil.rmtree(FOLDER / name, ignore_errors=True)
            if name == "rocm7":
                packages.unpack(FOLDER / name)
            else:
                asyncio.run(PARTS[name](FOLDER / name))
            _receipt(name).touch()


if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        _fetch(part)
    # py-rattler 0.30 sometimes crashes while the interpreter shuts down.
    os._exit(0)
