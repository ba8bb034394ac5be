"""A log for code that may run where the program's own log handlers could hang.

A handler may want a lock that a caller holds while it waits for one of our threads. Under gevent it
may also switch greenlets, which moves a provider's stack away in the midst of its work. Records
from such places wait until the call has returned.
"""

import collections
import contextlib
import logging
import sys
from typing import Any

from ortrocm import _native

pending: collections.deque[tuple[logging.Logger, int, object, tuple[Any, ...]]]
pending = collections.deque()


class _Postponing(logging.LoggerAdapter):  # type: ignore[type-arg]
    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if _must_wait():
            pending.append((self.logger, level, msg, args))
        else:
            self.logger.log(level, msg, *args, **kwargs)


def has_greenlets() -> bool:
    return "gevent" in sys.modules or "eventlet" in sys.modules


def _must_wait() -> bool:
    return _native.works_for_another_thread() or (has_greenlets() and _native.is_in_provider())


def get_logger(name: str) -> _Postponing:
    return _Postponing(logging.getLogger(name), None)


def flush() -> None:
    with contextlib.suppress(IndexError):
        while pending and not _must_wait():
            logger, level, message, arguments = pending.popleft()
            logger.log(level, message, *arguments)
