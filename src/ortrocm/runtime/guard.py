"""Puts the guard between the providers and HIP, and proves that it is there."""

import os
import threading

from ortrocm import _guard, installation
from ortrocm.hardware import hip
from ortrocm.hardware.discovery import survey
from ortrocm.runtime import provider_library

# File name prefixes. The provider and MIGraphX take nearly all of a session's memory, so no limit
# holds without them. The others may be loaded twice, the second time for PyTorch and its own HIP.
_ESSENTIAL = (*installation.PROVIDER_FILES, "libmigraphx")
_HELPERS = ("libMIOpen", "librocblas", "libhipblas", "libhipfft", "librocfft")
_THREAD_STARTER = "onnxruntime_pybind11_state"

_lock = threading.Lock()
_proved: set[str] = set()


def engage(providers: tuple[str, ...], device_index: int) -> str | None:
    """Returns why the guard cannot take effect, or None once it has."""
    with _lock:
        if not _proved:
            gauges = [gpu.gauge for gpu in survey().gpus]
            _guard.install(hip.library(), gauges, _ESSENTIAL + _HELPERS, _THREAD_STARTER)
        for provider in providers:
            if provider not in _proved and (problem := _prove(provider, device_index)):
                return _bypassed() or problem
            _proved.add(provider)
        return _bypassed()


def _prove(provider: str, device_index: int) -> str | None:
    """This also makes MIGraphX load its GPU library, which the guard must see before any model."""
    account = _guard.Account(None, _guard.Budget())
    outcome = "it did not see the provider's allocations"
    try:
        account.call(provider_library.allocate_once, (provider, device_index))
    except Exception as error:
        outcome = f"its trial allocation failed: {error}"
    return None if account.peak or account.refused else outcome


def _bypassed() -> str | None:
    names = [os.path.basename(path) for path in _guard.unguarded()]
    if essential := [name for name in names if name.startswith(_ESSENTIAL)]:
        return (
            f"the hipMalloc calls of {', '.join(essential)} go to another library, "
            "such as one in LD_PRELOAD"
        )
    return None
