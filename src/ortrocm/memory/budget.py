"""Turns the limit that was asked for into bytes, and says how."""

from dataclasses import dataclass

from ortrocm.hardware.memory import MemoryInfo
from ortrocm.sizes import Limit, format_share, format_size


@dataclass(frozen=True)
class Budget:
    cap: int | None  # never passed, and never lowered
    room: int | None  # what the GPU can give at this moment; None if the session does not ask
    steps: tuple[str, ...]

    @property
    def limit(self) -> int | None:
        """The figure that the plan shows."""
        return self.cap or self.room


def compute_budget(
    asked: Limit,
    memory: MemoryInfo | None,
    *,
    promised: int = 0,
    booked: int = 0,
    counted: bool = True,
) -> Budget:
    """`promised` is free but reserved by other sessions; `booked` is this session's reservation.

    `counted`: the kernel has a counter of this GPU's memory.
    """
    cap = booked or asked.bytes_of(memory.total if memory else None)
    if memory is None:
        limit = f"{format_size(cap)} ({asked.setting})" if cap else "none"
        return Budget(cap, None, ("memory: cannot be read", f"limit: {limit}"))

    steps = [
        f"memory: {format_size(memory.free)} free of {format_size(memory.total)}, "
        f"from {memory.source}",
        *(f"note: {note}" for note in memory.notes),
    ]
    if asked.unlimited:
        return Budget(None, None, (*steps, f"limit: none ({asked.setting})"))

    if booked:
        reservation = f"limit: {format_size(booked)} ({asked.setting}), reserved"
        return Budget(booked, None, (*steps, reservation))

    if not (counted or promised):
        steps.append("note: only HIP gives a figure, so the driver decides what fits")
    room = max(memory.free - promised, 0)
    arithmetic = f"{format_size(memory.free)} free"
    if promised:
        arithmetic += f" - {format_size(promised)} reserved by others = {format_size(room)}"
    if cap is None:
        return Budget(None, room, (*steps, f"limit: whatever is free (auto); now {arithmetic}"))

    request = format_size(cap)
    if asked.share is not None:
        request = f"{format_share(asked.share)} of {format_size(memory.total)} = {request}"
    request += f" ({asked.setting})"
    if cap > room:
        request += f"; for now the GPU has only {arithmetic}"
    return Budget(cap, room, (*steps, f"limit: {request}"))
