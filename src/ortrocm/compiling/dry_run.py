"""Lets `ortrocm compile --check` find out what the cache lacks, without a compile."""

import contextlib
import contextvars
from collections.abc import Iterator

# Unless it is None, a compile on this thread fails at once, and leaves its description here.
lacking = contextvars.ContextVar[list[str] | None]("lacking", default=None)


@contextlib.contextmanager
def compiling_nothing() -> Iterator[list[str]]:
    found: list[str] = []
    token = lacking.set(found)
    try:
        yield found
    finally:
        lacking.reset(token)
