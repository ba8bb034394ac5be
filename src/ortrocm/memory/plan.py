"""The records that a session shows of itself."""

from dataclasses import dataclass, field

from ortrocm.hardware.device import Device
from ortrocm.hardware.memory import MemoryInfo


@dataclass(frozen=True)
class Plan:
    """Where a session runs and under what limit. `str()` shows how the limit came about."""

    provider: str
    device: Device | None
    memory: MemoryInfo | None
    limit: int | None
    enforced: bool
    _steps: tuple[str, ...] = field(default=(), repr=False, compare=False)

    def __str__(self) -> str:
        head = f"{self.provider} on {self.device}" if self.device else self.provider
        return "\n  ".join([head, *self._steps])


@dataclass(frozen=True)
class MemoryUsage:
    """The bytes of GPU memory that a session holds, and the most that it has held."""

    held: int
    peak: int
