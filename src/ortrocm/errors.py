"""What ortrocm raises and warns."""

import sys
import warnings


class OrtRocmError(RuntimeError):
    """The base of ortrocm's errors."""


class NoDeviceError(OrtRocmError):
    """The GPU that was asked for is not there."""


class ProbeError(OrtRocmError):
    """No source could say how much memory a GPU has."""


class ProviderError(OrtRocmError):
    """ONNX Runtime cannot use the GPU."""


class OutOfMemoryError(OrtRocmError):
    """A session needs more GPU memory than its limit or the GPU allows."""


class CpuFallbackWarning(RuntimeWarning):
    """A session that was meant for the GPU runs on the CPU."""


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the user's line, however deep in ortrocm and ONNX Runtime the call is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INNER_PACKAGES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


_INNER_PACKAGES = ("ortrocm.", "onnxruntime.")
