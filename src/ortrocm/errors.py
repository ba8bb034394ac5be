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
    """A session needs more GPU memory than its limit or the GPU allows.

    Its figures are bytes at the time of the refusal, or None where they are not known.
    """

    requested: int | None = None
    limit: int | None = None  # the lower of the session's and the process's
    held: int | None = None  # by the session
    free: int | None = None  # on the GPU


class CpuFallbackWarning(RuntimeWarning):
    """A session that was meant for the GPU runs on the CPU."""


class Tally:
    """Counts one kind of mishap, for metrics and the pytest plugin."""

    count = 0
    last = ""

    def add(self, message: str) -> None:
        self.count += 1
        self.last = message


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    """Warn at the user's line, however deep in ortrocm and ONNX Runtime the call is."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INNER_PACKAGES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


_INNER_PACKAGES = ("ortrocm.", "onnxruntime.")
