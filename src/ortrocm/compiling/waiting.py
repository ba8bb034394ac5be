"""Lets a caller out of a wait inside the provider.

A provider has no way to come back later. So its compile is failed, and its model is never run
again: the next run loads it afresh, and finds the program that was compiled meanwhile.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ortrocm._native import MigraphxRequest


class Left(Exception):
    """The caller waits no longer."""


@dataclass
class Exit:
    """`is_wanted` is asked while the caller waits. `taken` tells it why its call has failed."""

    is_wanted: Callable[[], bool]
    taken: bool = False


@dataclass
class Patience:
    """Of one session's callers."""

    can_reload: Callable[[], bool] = bool

    @contextlib.contextmanager
    def until(self, is_wanted: Callable[[], bool]) -> Iterator[Exit]:
        """For this session's calls that the current thread makes within the block."""
        token = _exits.set((*_exits.get(), (self, way_out := Exit(is_wanted))))
        try:
            yield way_out
        finally:
            _exits.reset(token)

    def check(self, request: MigraphxRequest) -> None:
        """Raises Left after Ctrl-C, or if the caller wants an exit."""
        wanted = [way_out for own, way_out in _exits.get() if own is self and way_out.is_wanted()]
        if (wanted or request.interrupted) and (request.loading or self.can_reload()):
            for way_out in wanted:
                way_out.taken = True
            raise Left


def pauses() -> Iterator[float]:
    """The seconds to sleep between looks. They grow, since some compiles are over at once."""
    pause = 0.001
    while True:
        yield (pause := min(pause * 1.3, 0.02))


_exits = contextvars.ContextVar[tuple[tuple[Patience, Exit], ...]]("exits", default=())
