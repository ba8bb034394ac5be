"""This process's memory on each GPU, and the one limit that all its sessions there share."""

import contextlib
from dataclasses import dataclass, replace

from ortrocm import _native, settings
from ortrocm.hardware import hip
from ortrocm.hardware.discovery import Gpu
from ortrocm.settings import Keywords, Settings
from ortrocm.sharing import admission, holding
from ortrocm.sharing.admission import Admission, Request
from ortrocm.sizes import Limit


@dataclass
class _Used:
    gpu: Gpu
    memory: _native.GpuMemory
    total: int | None = None
    measured: int | None = None  # what "auto" has come to
    reserved: bool = False  # a session has booked the limit, so the booking follows it

    def resolved(self, limit: Limit) -> Limit:
        return replace(limit, size=self.measured) if _is_auto(limit) else limit

    def size(self, limit: Limit) -> int | None:
        return self.resolved(limit).bytes_of(self.total)


_chosen: Limit | None = None
_gpus: dict[int, _Used] = {}  # by device index


def admit(request: Request, wanted: Settings, keywords: Keywords) -> Admission:
    """Places a session. If it reserves under a process limit, that is booked, once for them all."""
    limit = current()
    # With reserve=True and a memory_limit, the program has asked for this session's own booking.
    books_own = limit.unlimited or (keywords.reserve is not None and wanted.limit.explicit)
    for_process = wanted.reserve and not books_own
    if for_process:
        request = replace(request, limit=limit, for_process=True)
    admitted = (
        admission.reserve(request, wanted.reserve_timeout)
        if wanted.reserve
        else admission.admit(request)
    )
    used = _used(admitted.gpu)
    if for_process:
        used.measured, used.reserved = admitted.booked, True
        return replace(admitted, booked=0)
    if _is_auto(limit) and not (used.measured and admitted.gpu.device.index in request.home):
        used.measured = admission.room_for_process(admitted.gpu)
    return admitted


def gpu_memory(gpu: Gpu, total: int | None = None) -> _native.GpuMemory:
    used = _used(gpu)
    used.total = total or used.total
    _apply(current())
    return used.memory


def choose(limit: Limit | None) -> None:
    """None goes back to the variable. Idle blocks over the new limit go back to the driver.

    If a booking cannot grow with it, this raises OutOfMemoryError and nothing changes.
    """
    global _chosen
    new = limit or settings.process_limit()
    gpus = _gpus.copy().values()
    sizes = [
        admission.room_for_process(used.gpu) if _is_auto(new) else new.bytes_of(used.total)
        for used in gpus
    ]
    with contextlib.ExitStack() as on_failure:
        for used, bytes_ in zip(gpus, sizes, strict=True):
            if used.reserved and 0 < (old := holding.process_booking(used.gpu.key)) < (bytes_ or 0):
                larger = Request(
                    [used.gpu], replace(new, size=bytes_, share=None), for_process=True
                )
                admission.reserve(larger, timeout=0).release()  # the open sessions keep it
                on_failure.callback(holding.lower_process_booking, used.gpu.key, old)
        on_failure.pop_all()
    _chosen = limit
    for used, bytes_ in zip(gpus, sizes, strict=True):
        used.measured = bytes_
        if used.reserved:
            holding.lower_process_booking(used.gpu.key, bytes_ or 0)
    _apply(new)


def current(device_index: int | None = None) -> Limit:
    """On a GPU that has had a session, "auto" has a size."""
    limit = _chosen or settings.process_limit()
    return _gpus[device_index].resolved(limit) if device_index in _gpus else limit


def size(device_index: int) -> int | None:
    """The limit on a GPU that has had a session."""
    return _gpus[device_index].size(current()) if device_index in _gpus else None


def is_reserved(device_index: int) -> bool:
    return device_index in _gpus and holding.process_booking(_gpus[device_index].gpu.key) > 0


def excess() -> dict[int, int]:
    """By how much sessions are over the limit, for each GPU on which they are."""
    over = {i: gpu.memory.held - (size(i) or 2**64) for i, gpu in _gpus.copy().items()}
    return {index: amount for index, amount in over.items() if amount > 0}


def held(device_index: int | None = None) -> int:
    """What sessions hold on one GPU or on all, closed ones included."""
    return sum(gpu.memory.held for i, gpu in _gpus.copy().items() if device_index in (i, None))


def _is_auto(limit: Limit) -> bool:
    return not (limit.explicit or limit.unlimited)


def _used(gpu: Gpu) -> _Used:
    index = gpu.device.index
    return _gpus.get(index) or _gpus.setdefault(
        index, _Used(gpu, _native.GpuMemory(hip.library(), index, gpu.gauge))
    )


def _apply(limit: Limit) -> None:
    # A share that is too small for any one GPU raises before anything has changed.
    for used, bytes_ in [(used, used.size(limit)) for used in _gpus.copy().values()]:
        used.memory.set_limit(bytes_)
        used.memory.set_reservation(holding.process_booking(used.gpu.key))
        holding.show_process_limit(used.gpu.key, bytes_ or 0)
