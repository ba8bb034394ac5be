"""Small files beside the cache's entries, which only save time. Any may be missing or damaged."""

import contextlib
import fcntl
import json
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# What JSON from a file can raise as it is read: nesting overflows the stack, and 1e999 an integer.
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError)
_TALLY = "tally"
_DAY = 24 * 3600
_UNUSED_FOR = 30 * _DAY


@dataclass
class Tally:
    """The bytes in all entries. People and older releases change the folder without telling it."""

    used: int | None = None  # None if they must be counted
    counted_at: float = 0


class Notes:
    def __init__(self, cache: Path) -> None:
        self._cache, self._path = cache, cache / "notes"

    def read(self, name: str) -> Any:
        """None if there is none."""
        with contextlib.suppress(OSError, *MALFORMED):
            return json.loads((self._path / name).read_bytes())
        return None

    def write(self, name: str, value: object) -> None:
        """A reader that meets half of it finds no valid JSON, and so no note."""
        with contextlib.suppress(OSError), open(self._open(name, os.O_TRUNC), "w") as file:
            json.dump(value, file)

    @contextlib.contextmanager
    def tally(self) -> Iterator[Tally]:
        """The caller brings it up to date. Nobody waits for it, since its holder may be stopped."""
        with contextlib.ExitStack() as stack:
            try:
                file = stack.enter_context(open(self._open(_TALLY), "r+"))
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                file = None
            if not file:
                yield Tally()
                self.forget_tally()  # its holder does not know of this change
                return
            tally = Tally()
            with contextlib.suppress(*MALFORMED):
                used, counted_at = json.load(file)
                if 0 <= time.time() - counted_at < _DAY:
                    tally = Tally(int(used), counted_at)
            file.seek(0)
            file.truncate()  # so that a change that fails halfway leaves none
            yield tally
            json.dump([tally.used, tally.counted_at], file)

    def forget_tally(self) -> None:
        with contextlib.suppress(OSError):
            (self._path / _TALLY).unlink()

    def prune(self, older_than: float = _UNUSED_FOR) -> None:
        for path in self._path.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime >= older_than and path.name != _TALLY:
                    path.unlink()

    def _open(self, name: str, flags: int = 0) -> int:
        mode = stat.S_IMODE(self._cache.stat().st_mode)
        self._path.mkdir(mode, exist_ok=True)
        flags |= os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        return os.open(self._path / name, flags, mode & 0o666)
