"""ONNX Runtime on AMD GPUs, with right answers, few compiles and a limit that holds.

The interface is the names in `__all__`, and `metrics.Collector`. All else may change.
"""

import importlib
from typing import TYPE_CHECKING, Any

from ortrocm.errors import (
    CpuFallbackWarning,
    NoDeviceError,
    OrtRocmError,
    OutOfMemoryError,
    ProbeError,
    ProviderError,
)
from ortrocm.hardware.device import Device
from ortrocm.verification.result import Verification

# A library that is too old for the extension must not stop the doctor, which names that library.
_import_failure: ImportError | None = None
try:
    importlib.import_module("ortrocm._native")
except ImportError as _error:
    _import_failure = ImportError(
        f"ortrocm's extension cannot be imported: {_error}. `ortrocm doctor` says how to fix it."
    )
    _import_failure.__cause__ = _error
else:
    from ortrocm.compiling.stats import CompileStats
    from ortrocm.hardware.discovery import devices
    from ortrocm.hardware.memory import MemoryInfo, memory_info
    from ortrocm.memory.plan import MemoryUsage, Plan
    from ortrocm.patching import patch
    from ortrocm.session.process_limit import set_process_limit
    from ortrocm.session.verify import verify

if TYPE_CHECKING:
    from ortrocm.pool import SessionPool
    from ortrocm.session.inference_session import InferenceSession

__all__ = [
    "CompileStats",
    "CpuFallbackWarning",
    "Device",
    "InferenceSession",
    "MemoryInfo",
    "MemoryUsage",
    "NoDeviceError",
    "OrtRocmError",
    "OutOfMemoryError",
    "Plan",
    "ProbeError",
    "ProviderError",
    "SessionPool",
    "Verification",
    "devices",
    "memory_info",
    "patch",
    "set_process_limit",
    "verify",
]

# Pickles then name these by their public path, which stays when a module moves.
for _public in map(globals().get, __all__):
    if isinstance(_public, type):
        _public.__module__ = __name__

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if _import_failure and name in __all__:
            raise _import_failure
        if name == "SessionPool":
            return importlib.import_module("ortrocm.pool").SessionPool
        # The class derives from ONNX Runtime's, so it cannot exist until that is imported.
        if name != "InferenceSession":
            raise AttributeError(f"module 'ortrocm' has no attribute {name!r}")
        return importlib.import_module("ortrocm.session").session_class()


def __dir__() -> list[str]:
    return __all__
