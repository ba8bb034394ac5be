"""Tells the user when an error has left HIP unusable for the rest of the process."""

import re

from ortrocm import _native
from ortrocm.hardware import hip
from ortrocm.hardware.device import Device
from ortrocm.ort import private

# hipErrorECCNotCorrectable, IllegalAddress, LaunchTimeOut, Assert and LaunchFailure, in ONNX
# Runtime's words and in ours. HIP never forgets one (Device::GetGPUError, in HIP_INIT_API).
_CODES = "(214|700|702|710|719)"
_FATAL = re.compile(
    rf"HIP failure {_CODES}\b|failed with [\w ]+ \({_CODES}\)|hipErrorIllegalAddress"
)
# A library reports a failure of its own, whatever HIP told it.
_LIBRARY_FAILURE = re.compile(r"[A-Z]+ failure|Failed to call function")
_RESTART = "The process must restart"


def raise_if_fatal(error: Exception, device: Device) -> None:
    """Raises the same error with advice added, so its class, cause and traceback stay."""
    text = evidence = str(error)
    if _RESTART in text:
        raise error
    if not _FATAL.search(text) and _LIBRARY_FAILURE.search(text):
        evidence = " ".join(_native.probe_memory(hip.library(), device.index, None)[3])
    if not _FATAL.search(evidence):
        return
    seen = "" if evidence == text else f" ({evidence})"
    message = (
        f"{text.rstrip()}\n{_RESTART}: {device} has had a fault{seen}, after which HIP fails "
        "every call in this process, also for a new session. If it comes back, check the inputs' "
        "indices and shapes, then run `ortrocm doctor --model MODEL`."
    )
    if isinstance(error, _native.Failure):  # our own call met it first; stock's would raise Fail
        raise private.Fail(message) from error
    error.args = (message,)
    raise error
