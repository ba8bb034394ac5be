"""Gives each pytest-xdist worker a GPU, and books its part of that GPU's memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

import pytest

from ortrocm import settings
from ortrocm.hardware import hip
from ortrocm.hardware.device import Device
from ortrocm.hardware.discovery import survey, variables_for_only
from ortrocm.memory import process_limit
from ortrocm.sharing import admission
from ortrocm.sizes import Limit

# The rest is for the display, and for what HIP and its libraries take in each worker.
_SHARED_OUT = Fraction(4, 5)
_PATIENCE = 60  # seconds


@dataclass(frozen=True)
class Share:
    device: Device
    memory_limit: int


def booked(config: pytest.Config) -> Iterator[Share]:
    """Yields the share once, and then releases it."""
    xdist = getattr(config, "workerinput", {"workerid": "gw0", "workercount": 1})
    workers = xdist["workercount"]
    wanted = settings.session_settings(settings.Keywords(), {})
    if wanted.names_device:
        gpus = [survey().find(wanted.device, wanted.device_setting)]
    else:
        gpus = admission.candidates()
    position = int(xdist["workerid"].removeprefix("gw")) % workers % len(gpus)
    limit = process_limit.current()
    if not limit.explicit:
        neighbours = len(range(position, workers, len(gpus)))
        limit = Limit("the worker's share", share=_SHARED_OUT / neighbours)
    request = admission.Request([gpus[position]], limit, for_process=True, with_hip=False)
    admitted = admission.reserve(request, _PATIENCE)
    try:
        with pytest.MonkeyPatch.context() as changes:
            device = admitted.gpu.device
            if not hip.started():  # so that a hard-coded device 0, and PyTorch, follow
                for name, value in variables_for_only(admitted.gpu).items():
                    changes.setenv(name, value)
                (device,) = survey().devices
            changes.setenv("ORTROCM_DEVICE", str(device.index))
            changes.setenv("ORTROCM_PROCESS_LIMIT", str(admitted.booked))
            yield Share(device, admitted.booked)
    finally:
        admitted.release()
