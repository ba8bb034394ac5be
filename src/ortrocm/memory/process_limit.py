"""This process's memory on each GPU, and the one limit that all its sessions there share."""

from dataclasses import dataclass

from ortrocm import _native, settings
from ortrocm.hardware import hip
from ortrocm.hardware.discovery import Gpu
from ortrocm.sizes import Limit


@dataclass
class _Used:
    memory: _native.GpuMemory
    total: int | None = None


_chosen: Limit | None = None
_gpus: dict[int, _Used] = {}  # by device index


def gpu_memory(gpu: Gpu, total: int | None = None) -> _native.GpuMemory:
    index = gpu.device.index
    used = _gpus.get(index) or _gpus.setdefault(
        index, _Used(_native.GpuMemory(hip.library(), index, gpu.gauge))
    )
    used.total = total or used.total
    _apply(current())
    return used.memory


def choose(limit: Limit | None) -> None:
    """None goes back to the variable. Idle blocks over the new limit go back to the driver."""
    global _chosen
    _apply(limit or settings.process_limit())
    _chosen = limit


def current() -> Limit:
    return _chosen or settings.process_limit()


def size(device_index: int) -> int | None:
    """The limit on a GPU that has had a session."""
    return current().bytes_of(_gpus[device_index].total) if device_index in _gpus else None


def excess() -> dict[int, int]:
    """By how much sessions are over the limit, for each GPU on which they are."""
    over = {i: gpu.memory.held - (size(i) or 2**64) for i, gpu in _gpus.copy().items()}
    return {index: amount for index, amount in over.items() if amount > 0}


def held(device_index: int | None = None) -> int:
    """What sessions hold on one GPU or on all, closed ones included."""
    return sum(gpu.memory.held for i, gpu in _gpus.copy().items() if device_index in (i, None))


def _apply(limit: Limit) -> None:
    # A share that is too small for any one GPU raises before anything has changed.
    sizes = [(gpu.memory, limit.bytes_of(gpu.total)) for gpu in _gpus.copy().values()]
    for memory, bytes_ in sizes:
        memory.set_limit(bytes_)
