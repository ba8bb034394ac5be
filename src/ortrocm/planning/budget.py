"""Turns the limit that was asked for into bytes."""

from dataclasses import dataclass

from ortrocm.hardware.memory import MemoryInfo
from ortrocm.sizes import MIB, Limit, format_share, format_size

LARGEST_HEADROOM = 512 * MIB


@dataclass(frozen=True)
class Budget:
    limit: int | None
    lowered: bool
    steps: tuple[str, ...]


def headroom(free: int) -> int:
    """What is left for kernels, libraries and the display, which are outside any limit."""
    return min(LARGEST_HEADROOM, free // 10)


def compute_budget(
    asked: Limit, memory: MemoryInfo | None, *, promised: int = 0, booked: int = 0
) -> Budget:
    """`promised` is free but reserved by other sessions; `booked` is this session's reservation."""
    wanted = booked or asked.bytes_of(memory.total if memory else None)
    if memory is None:
        limit = f"{format_size(wanted)} ({asked.setting})" if wanted else "none"
        return Budget(wanted, False, ("memory: cannot be read", f"limit: {limit}"))

    steps = [
        f"memory: {format_size(memory.free)} free of {format_size(memory.total)}, "
        f"from {memory.source}",
        *(f"note: {note}" for note in memory.notes),
    ]
    if asked.unlimited:
        return Budget(None, False, (*steps, f"limit: none ({asked.setting})"))

    if booked:
        reservation = f"limit: {format_size(booked)} ({asked.setting}), reserved"
        return Budget(booked, False, (*steps, reservation))

    available = max(memory.free - promised, 0)
    spare = headroom(available)
    room = available - spare
    arithmetic = f"{format_size(memory.free)} free"
    if promised:
        arithmetic += f" - {format_size(promised)} reserved by others"
    arithmetic += f" - {format_size(spare)} headroom = {format_size(room)}"
    if wanted is None:
        return Budget(room, False, (*steps, f"limit: {arithmetic} (auto)"))

    request = format_size(wanted)
    if asked.share is not None:
        request = f"{format_share(asked.share)} of {format_size(memory.total)} = {request}"
    request += f" ({asked.setting})"
    if wanted > room:
        return Budget(room, True, (*steps, f"limit: {request}, lowered to {arithmetic}"))
    return Budget(wanted, False, (*steps, f"limit: {request}"))
