"""Which GPU targets the installed provider and ROCm's libraries have kernels for."""

import functools
import logging
import mmap
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ortrocm import installation
from ortrocm.hardware.discovery import Gpu

log = logging.getLogger(__name__)

OVERRIDE = "HSA_OVERRIDE_GFX_VERSION"
# Each bundle of kernels opens with a table of its targets, and all bundles have the same ones.
_TARGET_PREFIX, _TABLE_SIZE = b"amdgcn-amd-amdhsa--gfx", 4096
_TARGET = re.compile(rb"amdhsa--(gfx[0-9a-f]{3,4}\b|gfx\d+(?:-\d)?-generic)")
# MIGraphX compiles for the GPU that it finds, but calls rocBLAS and the rest. These rows name what
# is known not to work, so that a target newer than this table gets the benefit of the doubt.
_LEFT_OUT_OF_ROCM = (
    r"gfx[678]..",  # not in rocBLAS's TARGET_LIST_ROCM_6.0 to 7.1 (CMakeLists.txt)
    r"gfx90[249c]",  # nor are the Vega APUs and Vega 12
    r"gfx103[1-7]",  # nor is RDNA 2, but for gfx1030
    r"gfx900|gfx101.",  # partly in those lists, but not among ROCm 6.4.1's supported targets
)
# From this release AMD publishes kernels for each target apart, and for more of them
# (ROCm/TheRock, SUPPORTED_GPUS.md). It does not test most of those.
FIRST_SPLIT_BY_TARGET = (7, 14)
_ADDED_BY_SPLIT = r"gfx90[06]|gfx101[0-2]|gfx103[0-6]"
# Each pair shares one generic target, and so one instruction set (LLVM's AMDGPUUsage). gfx904 and
# gfx906 lack gfx900's v_mad_mix. gfx1037 is older kernels' name for a gfx1036 (kfd_device.c).
_STANDS_IN = (
    (r"gfx90[29c]", "gfx900"),
    (r"gfx101[1-3]", "gfx1010"),
    (r"gfx103[1-7]", "gfx1030"),
    (r"gfx110[1-3]|gfx115[0-3]", "gfx1100"),
)


def supported(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Those that can run a model, or all of them if none is known to."""
    # With an override the user has said what the GPUs are to pass for.
    if len({gpu.device.arch for gpu in gpus}) < 2 or any(
        v.startswith(OVERRIDE) for v in os.environ
    ):
        return list(gpus)
    usable = [gpu for gpu in gpus if has_kernels(gpu.device.arch)]
    # An integrated GPU is no way out: it would turn a clear error into a slow session.
    if all(gpu.device.integrated for gpu in usable):
        return list(gpus)
    for gpu in gpus:
        if gpu not in usable and not gpu.device.integrated:
            _say_once(f"{gpu.device} is passed over: there are no kernels for {gpu.device.arch}")
    return usable


def has_kernels(arch: str) -> bool:
    """For the installed wheel. One with both providers may run on either, so it needs only one."""
    if len(installation.provider_libraries()) == 1 and (built := wheel_targets()):
        return covers(built, arch)
    return rocm_supports(arch)


def rocm_supports(arch: str, release: tuple[int, ...] = ()) -> bool:
    """With no release, whether those before FIRST_SPLIT_BY_TARGET do."""
    if release >= FIRST_SPLIT_BY_TARGET and re.fullmatch(_ADDED_BY_SPLIT, arch):
        return True
    return not any(re.fullmatch(row, arch) for row in _LEFT_OUT_OF_ROCM)


def relative_of(arch: str) -> str | None:
    """The target whose kernels it can run, under HSA_OVERRIDE_GFX_VERSION."""
    return next((other for pattern, other in _STANDS_IN if re.fullmatch(pattern, arch)), None)


def covers(built: Sequence[str], arch: str) -> bool:
    major, minor = arch[3:-2], arch[-2:-1]
    return not {arch, f"gfx{major}-generic", f"gfx{major}-{minor}-generic"}.isdisjoint(built)


def wheel_targets() -> list[str]:
    """What the ROCm provider was compiled for. MIGraphX's has no kernels of its own."""
    libraries = installation.provider_libraries()
    rocm = (path for path in libraries if path.name == installation.ROCM_PROVIDER_FILE)
    return [name for path in rocm for name in _built_for(path)]


@functools.cache
def _built_for(library: Path) -> list[str]:
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            start = data.find(_TARGET_PREFIX)
            table = data[start : start + _TABLE_SIZE] if start >= 0 else b""
    except (OSError, ValueError):
        return []  # the loader reports a broken library better
    names = {name.decode() for name in _TARGET.findall(table)}
    return sorted(names, key=lambda name: (len(name), name))


@functools.cache
def _say_once(message: str) -> None:
    log.warning("%s", message)
