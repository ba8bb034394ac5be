"""Starts HIP and the provider, and gets a new session its GPU."""

import logging
import os

from ortrocm import _native
from ortrocm.errors import NoDeviceError, OrtRocmError, OutOfMemoryError, ProviderError, warn
from ortrocm.hardware import hip, libraries
from ortrocm.hardware.discovery import survey
from ortrocm.planning import admission
from ortrocm.planning.admission import Admission, Request
from ortrocm.runtime import census, out_of_memory, provider_library
from ortrocm.settings import Settings

log = logging.getLogger(__name__)

_WEIGHT_FILE_ENDINGS = ("", ".data", "_data")


class GpuUnavailable(Exception):
    """The session can only run on the CPU. The text gives the cause and the fix."""

    def __init__(self, reason: str, kind: type[OrtRocmError] = ProviderError) -> None:
        super().__init__(reason)
        self.kind = kind


def arrive(providers: tuple[str, ...], wanted: Settings, model: str | bytes) -> Admission:
    _start(providers, wanted)
    if wanted.auto_device:
        gpus = admission.candidates()
    elif wanted.device is None:
        gpus = admission.candidates()[:1]
    else:
        gpus = [survey().find(wanted.device, wanted.device_setting)]
    home = {session.setup.device_index for session in census.open_sessions()}
    request = Request(gpus, wanted.limit, _size(model), home)
    if not wanted.reserve:
        return admission.admit(request)
    try:
        return admission.reserve(request, wanted.reserve_timeout)
    except OutOfMemoryError as refusal:
        raise out_of_memory.create(str(refusal)) from None


def report_problems(admitted: Admission, wanted: Settings) -> None:
    if not admitted.problems:
        return
    if wanted.auto_device:
        warn(admitted.caveat)
    else:  # with no ledger at all, nobody has a booking that this session could take
        log.log(logging.WARNING if admitted.holding else logging.INFO, "%s", admitted.caveat)


def _start(providers: tuple[str, ...], wanted: Settings) -> None:
    if hip.forked():
        raise ProviderError(f"Cannot make a GPU session: {hip.FORKED}. {hip.FORK_ADVICE}")
    has_hip = libraries.load_providers_hip()
    found = survey()
    if not found.gpus:
        # Programs written for one GPU pass device_id 0 without meaning a particular one.
        any_gpu = wanted.auto_device or (wanted.device_setting, wanted.device) == ("device_id", "0")
        if wanted.device is not None and not any_gpu:
            found.find(wanted.device, wanted.device_setting)
        raise GpuUnavailable(found.describe(), NoDeviceError)
    try:
        # The ROCm provider aborts the process if it is loaded while HIP finds no GPU.
        if has_hip:
            hip.library().devices()
    except _native.Failure as failure:
        raise GpuUnavailable(
            f"the kernel lists a GPU, but HIP does not start: {failure}. Check that this ROCm "
            f"release supports {found.devices[0].arch} and the loaded amdgpu driver."
        ) from None
    for provider in providers:
        if problem := provider_library.load(provider):
            raise GpuUnavailable(
                f"{provider} cannot be loaded: {problem}. Install the ROCm release that this "
                "ONNX Runtime was built for, or the wheel that was built for your ROCm."
            )
    hip.start()


def _size(model: str | bytes) -> int:
    if isinstance(model, bytes):
        return len(model)
    paths = (model + ending for ending in _WEIGHT_FILE_ENDINGS)
    return sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
