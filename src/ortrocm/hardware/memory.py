"""Asks each source in turn how much memory a GPU has free."""

import functools
from dataclasses import dataclass

from ortrocm import _native
from ortrocm._native import Failure
from ortrocm.errors import ProbeError
from ortrocm.hardware import hip, libraries
from ortrocm.hardware.device import Device
from ortrocm.hardware.discovery import Gpu, survey
from ortrocm.hardware.topology import Node, pci_id
from ortrocm.sizes import MIB, format_size

SOURCES = ("hip", "rocm_smi", "amdsmi", "sysfs")
_ROUNDING = 8 * MIB  # HIP rounds its figure, and counts the blocks that it caches as free
Reading = tuple[int, int] | str  # free and total bytes, or why there are none


@dataclass(frozen=True, init=False)
class MemoryInfo:
    """Bytes on one GPU. `notes` says why earlier sources were passed over, or a figure lowered."""

    free: int
    total: int
    used: int
    source: str
    notes: tuple[str, ...]

    def __init__(self, free: int, total: int, used: int, source: str, notes: tuple[str, ...]):
        # A frozen dataclass's own __init__ takes as long as reading the kernel's counter.
        fields = self.__dict__
        fields["free"], fields["total"], fields["used"] = free, total, used
        fields["source"], fields["notes"] = source, notes


def memory_info(device: int | str | Device = 0, *, source: str | None = None) -> MemoryInfo:
    """A GPU's memory, from the first of HIP, rocm_smi, amdsmi and sysfs that answers.

    `source` asks only that one. Asking HIP starts it; "sysfs" is safe before a fork.
    """
    gpu = survey().find(device)
    if source == "sysfs":
        return _from_sysfs(gpu, ())
    if source is not None and source not in SOURCES:
        raise ValueError(f"source={source!r} is not one of {', '.join(SOURCES)}.")

    notes: list[str] = []
    runtime = smi = None
    if source in (None, "hip") and (runtime := _started_hip(notes)):
        gpu = survey().find(device)  # HIP's list has now replaced the prediction
    obstacle = _smi_obstacle(gpu.node)
    if source in (None, "rocm_smi") and gpu.node and not obstacle:
        smi = _smi_query(gpu.node, _native.loader_generation())

    answered, free, total, failures = _native.probe_memory(runtime, gpu.device.index, smi)
    notes += failures
    if answered and (info := _checked(gpu, answered, free, total, notes)):
        return info
    if source in (None, "rocm_smi") and not smi:
        notes.append(f"rocm_smi: {obstacle or 'it clashes with amdsmi, which this process uses'}")
    if source in (None, "amdsmi") and (info := _from_amdsmi(gpu, notes)):
        return info
    if source is None:
        return _from_sysfs(gpu, tuple(notes))
    raise _no_answer(gpu, notes)


def quiet_memory_info(gpu: Gpu) -> MemoryInfo:
    """From sysfs, unless only HIP knows the GPU, in which case HIP has started already."""
    return _from_sysfs(gpu, ()) if gpu.node else memory_info(gpu.device.index)


def raw_readings(gpu: Gpu) -> dict[str, Reading]:
    """Each source's answer, with HIP's not lowered by what only the kernel counts."""
    readings: dict[str, Reading] = {}
    for source in SOURCES:
        try:
            info = memory_info(gpu.device, source=source)
            readings[source] = info.free, info.total
        except ProbeError as error:
            readings[source] = str(error).splitlines()[1].strip().removeprefix(f"{source}: ")
    # An APU's and a partition's figures differ from HIP's by design.
    whole_card = gpu.node and not gpu.node.uses_gtt and gpu.node.partition is None
    if whole_card and not isinstance(readings["hip"], str):
        answered, free, total, _ = _native.probe_memory(hip.library(), gpu.device.index, None)
        if answered:
            readings["hip"] = free, total
    return readings


def _started_hip(notes: list[str]) -> _native.Hip | None:
    try:
        if hip.forked():
            raise Failure(hip.FORKED)
        hip.start()
        return hip.library()
    except Failure as failure:
        notes.append(f"hip: {failure}")
        return None


def _smi_obstacle(node: Node | None) -> str | None:
    if node is None:
        return _NOT_IN_SYSFS
    return None if node.partition is None else "it reports the whole card, not one partition"


@functools.lru_cache(maxsize=128)
def _smi_query(node: Node, generation: int) -> _native.SmiQuery | None:
    if libraries.loaded(libraries.AMD_SMI) and not libraries.loaded(libraries.ROCM_SMI):
        return None
    places = libraries.candidates(libraries.ROCM_SMI)
    return _native.SmiQuery(places, pci_id(node.pci_address), node.uses_gtt)


def _from_amdsmi(gpu: Gpu, notes: list[str]) -> MemoryInfo | None:
    from ortrocm.hardware import amd_smi

    try:
        if (obstacle := _smi_obstacle(gpu.node)) or not gpu.node:
            raise Failure(obstacle)
        free, total = amd_smi.read_memory(pci_id(gpu.node.pci_address), gpu.node.uses_gtt)
    except Failure as failure:
        notes.append(f"amdsmi: {failure}")
        return None
    return _checked(gpu, "amdsmi", free, total, notes)


def _from_sysfs(gpu: Gpu, notes: tuple[str, ...]) -> MemoryInfo:
    try:
        if (gauge := gpu.gauge) is None:
            raise Failure(_NOT_IN_SYSFS)
        free, total = gauge.read()
    except Failure as failure:
        raise _no_answer(gpu, [*notes, f"sysfs: {failure}"]) from None
    return MemoryInfo(free, total, total - free, "sysfs", notes)


def _checked(gpu: Gpu, source: str, free: int, total: int, notes: list[str]) -> MemoryInfo | None:
    """A library's answer, lowered to what the kernel leaves; None if it cannot be trusted."""
    claimed = free
    if gpu.node and (gauge := gpu.gauge):
        if gpu.node.uses_gtt or gpu.node.partition is not None:
            total = min(total, gauge.size)
        try:
            free, total = gauge.lowered(free, total)
        except Failure as failure:
            # rocm_smi 7 reports an unreadable counter as nothing used.
            if source != "hip" and claimed >= total:
                notes.append(f"{source}: its 0 bytes used cannot be trusted: {failure}")
                return None
            notes.append(f"sysfs: other programs' memory may be missed: {failure}")
    free = min(free, total)
    if free < claimed - _ROUNDING:
        notes.append(
            f"{source} says {format_size(claimed)} is free, "
            f"but the kernel leaves only {format_size(free)}"
        )
    return MemoryInfo(free, total, total - free, source, tuple(notes))


def _no_answer(gpu: Gpu, notes: list[str]) -> ProbeError:
    lines = [f"Cannot read the memory of {gpu.device}:", *notes]
    return ProbeError("\n  ".join(lines) + "\nCheck that the amdgpu driver matches this ROCm.")


_NOT_IN_SYSFS = "the kernel lists no single GPU with this PCI address"
