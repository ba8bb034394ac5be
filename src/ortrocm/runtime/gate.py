"""Lets many threads use a session together, or one thread have it alone."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import Any, TypeVar

from ortrocm._native import Lane

T = TypeVar("T")
ANY_RUN = (0, 2**64 - 1, 2**64 - 1, None)  # terms for Lane.open


class Gate:
    """Entering takes no lock unless a thread wants to be alone, because every run pays for it."""

    def __init__(self) -> None:
        self._inside: list[int] = []
        self._owners: list[int] = []  # one thread, once for each time that it has asked
        self._lock = threading.RLock()
        # For runs that need no decision. It is opened from inside the gate, after one that did.
        self.lane = Lane(self._inside, self._owners)
        self.take_lane = self.lane.take

    def __enter__(self) -> None:
        me = get_ident()
        self._inside.append(me)
        if self._owners and me not in self._owners:
            self._inside.remove(me)
            with self._lock:
                self._inside.append(me)

    def leave(self) -> None:
        self._inside.remove(get_ident())

    def __exit__(self, *exception: object) -> None:
        self.leave()

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Waits for other threads to leave. The caller may itself be inside."""
        me = get_ident()
        # Two threads that both want to be alone must not wait for each other.
        entries = self._inside.count(me)
        for _ in range(entries):
            self._inside.remove(me)
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._lock)
            finally:
                self._inside.extend([me] * entries)
            self._owners.append(me)
            stack.callback(self._owners.pop)
            stack.callback(self.lane.close)  # what it has done may change the terms
            while any(thread != me for thread in self._inside.copy()):
                time.sleep(0.0005)
            yield

    def enter_if_idle(self) -> bool:
        self._inside.append(get_ident())
        idle = len(self._inside) == 1 and not self._owners
        if not idle:
            self.leave()
        return idle


def plain_call(function: Callable[..., T], args: tuple[Any, ...]) -> T:
    return function(*args)


def failing_first(function: Callable[..., T], error: Exception) -> Callable[..., T]:
    """Hands an error from the lane to the code that recovers, without running anything again."""
    errors = [error]

    def call(*args: Any) -> T:
        if errors:
            raise errors.pop()
        return function(*args)

    return call
