"""Lets many threads use a session together, or one thread have it alone."""

import contextlib
import threading
import time
from collections.abc import Iterator
from threading import get_ident


class Gate:
    """Entering takes no lock unless a thread wants to be alone, because every run pays for it."""

    def __init__(self) -> None:
        self._inside: list[int] = []
        self._owner: int | None = None
        self._lock = threading.RLock()

    def enter(self) -> None:
        me = get_ident()
        self._inside.append(me)
        if self._owner is not None and self._owner != me:
            self._inside.remove(me)
            with self._lock:
                self._inside.append(me)

    def leave(self) -> None:
        self._inside.remove(get_ident())

    def __enter__(self) -> None:
        self.enter()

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
            stack.callback(setattr, self, "_owner", self._owner)
            self._owner = me
            while any(thread != me for thread in self._inside.copy()):
                time.sleep(0.0005)
            yield

    def enter_if_idle(self) -> bool:
        self._inside.append(get_ident())
        idle = len(self._inside) == 1 and self._owner is None
        if not idle:
            self.leave()
        return idle
