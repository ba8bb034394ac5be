from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ortrocm._native import Gauge, Hip

_T = TypeVar("_T")

def install(
    hip: Hip, gauges: Sequence[Gauge | None], allocators: Sequence[str], thread_starter: str, /
) -> None: ...
def unguarded() -> list[str]: ...

class Budget:
    held: int
    def set_limit(self, limit: int | None, /) -> None: ...

class Account:
    held: int
    peak: int
    refused: int
    starved: bool
    def __init__(self, limit: int | None, shared: Budget, /) -> None: ...
    def publish(self, file: int, offset: int, at_once: bool, /) -> None: ...
    def stop_publishing(self) -> None: ...
    def call(self, function: Callable[..., _T], arguments: tuple[Any, ...], /) -> _T: ...
