"""Puts hooks between the providers' libraries and HIP. docs/architecture.md says why."""

import functools
import os

from ortrocm import _native
from ortrocm._native import LibraryKind
from ortrocm.hardware import hip
from ortrocm.hardware.discovery import survey
from ortrocm.ort import PYTHON_MODULE

Hooked = tuple[tuple[str, LibraryKind], ...]  # file name prefixes

# Both providers use these. They may be loaded twice, the second time for PyTorch and its own HIP.
_MATH_LIBRARIES: Hooked = tuple(
    (prefix, LibraryKind.FRAGILE)
    for prefix in ("libMIOpen", "librocblas", "libhipblas", "libhipfft", "librocfft")
)


def install_hip_hooks(essential: Hooked) -> str | None:
    """Says what is wrong if an `essential` library, without which no limit holds, bypasses them."""
    return _install(essential, _native.loader_generation())


@functools.lru_cache(maxsize=1)
def _install(essential: Hooked, loader_generation: int) -> str | None:
    gauges = [gpu.gauge for gpu in survey().gpus]
    libraries = essential + _MATH_LIBRARIES
    paths = _native.install_hip_hooks(hip.library(), gauges, libraries, PYTHON_MODULE)
    prefixes = tuple(prefix for prefix, _ in essential)
    if names := [name for name in map(os.path.basename, paths) if name.startswith(prefixes)]:
        return (
            f"the hipMalloc calls of {', '.join(names)} go to another library, "
            "such as one in LD_PRELOAD"
        )
    return None
