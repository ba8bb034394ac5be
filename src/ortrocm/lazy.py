"""Python 3.12's `functools.cached_property`, for 3.10 and 3.11 too.

Theirs holds one lock for all instances while it computes (CPython issue 87634). A child that is
forked meanwhile hangs on that lock, and so may a finalizer.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")


class cached_property(Generic[T]):
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, kind: type | None = None) -> T:
        """Threads that race may each compute a value, but all get the first."""
        if instance is None:
            return cast(T, self)
        return cast(T, vars(instance).setdefault(self._compute.__name__, self._compute(instance)))
