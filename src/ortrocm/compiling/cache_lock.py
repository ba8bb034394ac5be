"""Lets one process compile a program while the others that want it wait.

The holder removes the file when it is done, stored or not, and all who waited go on at once. A
holder that is killed leaves the file, and one of them takes its place. A holder that is stopped no
longer touches the file, and they stop waiting. Nothing but time is lost without the lock.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

PATIENCE = 30  # seconds without a sign of life
_SIGN_EVERY = 0.05


class CompileLock:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: int | None = None
        self._held, self._last_sign = False, 0.0

    @classmethod
    def never_taken(cls) -> "CompileLock":
        """For a compile whose program goes to no folder."""
        return cls(Path(os.devnull))

    def waiting(self) -> Iterator[None]:
        """Yields until the lock is taken, or there is no more point in waiting for it."""
        sign, deadline = None, 0.0
        while not self.take_if_free():
            assert self._file is not None
            if not self._is_current():
                return
            if sign != (sign := os.fstat(self._file).st_mtime_ns):
                deadline = time.monotonic() + PATIENCE
            elif time.monotonic() > deadline:
                return
            yield

    def take_if_free(self) -> bool:
        if self._file is None:
            self._file = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # the file system has no locks
            pass
        self._held = self._is_current()
        return self._held

    def show_life(self) -> None:
        now = time.monotonic()
        if self._held and self._file is not None and now > self._last_sign + _SIGN_EVERY:
            self._last_sign = now
            with contextlib.suppress(OSError):
                os.utime(self._file)

    def hand_on(self) -> None:
        """The file is to stay, so that only one of those who wait takes over."""
        self._held = False

    def _is_current(self) -> bool:
        assert self._file is not None
        try:
            return os.path.samestat(os.fstat(self._file), self._path.stat())
        except FileNotFoundError:
            return False

    def __enter__(self) -> "CompileLock":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._held:
            with contextlib.suppress(OSError):
                self._path.unlink()
        if self._file is not None:
            os.close(self._file)
        self._file, self._held = None, False
