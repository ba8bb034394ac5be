"""Gives memory back when a session has been idle. With no timer running, there is no thread."""

import atexit
import functools
import math
import time
import weakref
from collections.abc import Callable

from ortrocm import _native
from ortrocm.hardware import hip
from ortrocm.session.registry import Entry

TRIM_AFTER = 10  # seconds
_SHORTEST_POLL, _LONGEST_SLEEP = 0.1, 24 * 3600

atexit.register(_native.stop_background)


class Timer:
    """Acts once the session has been idle for so long. A run only moves `last_used`."""

    def __init__(self, session: Entry, seconds: float, action: Callable[[Entry], object]) -> None:
        self._session, self._seconds, self._action = weakref.ref(session), seconds, action
        self.due = -math.inf

    def start(self, seconds: float | None = None) -> None:
        delay = min(self._seconds if seconds is None else seconds, _LONGEST_SLEEP)
        self.due = time.monotonic() + delay
        _native.call_later(hip.library(), delay, functools.partial(self._expire, self.due))

    def _expire(self, due: float) -> None:
        if due != self.due:  # it has been started again
            return
        if not (session := self._session()):
            return
        if session.busy:
            self.start(max(self._seconds, _SHORTEST_POLL))
        elif (left := session.last_used + self._seconds - time.monotonic()) > 0:
            self.start(left)
        else:
            self._action(session)


def timers(session: Entry, unload_after: float) -> list[Timer]:
    """The one that trims, and then the one that unloads, if any does."""
    trim = Timer(session, TRIM_AFTER, lambda idle: idle.trim_if_idle())
    if math.isinf(unload_after):
        return [trim]
    reason = f"idle for {unload_after:g} s"
    return [trim, Timer(session, unload_after, lambda idle: idle.unload_if_idle(reason))]
