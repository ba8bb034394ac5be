"""Keeps a claim alive: it counts for as long as this process holds a lock on its file."""

import atexit
import contextlib
import fcntl
import os
import threading
import weakref

from ortrocm._native import Account
from ortrocm.sharing.claim import HELD_OFFSET

# Held across a fork, so that the child knows of every descriptor that it has inherited.
_lock = threading.RLock()
_holdings: "weakref.WeakSet[Holding]" = weakref.WeakSet()


class Holding:
    _file: int | None = None
    _account: Account | None = None

    def __init__(self, folder: int, path: str) -> None:
        self._path, self.name = path, os.path.basename(path)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        with _lock:
            self._file = os.open(self.name, flags, 0o644, dir_fd=folder)
            _holdings.add(self)

    def establish(self, content: bytes) -> bool:
        """False if a reader has swept the file away: until it is locked, it looks abandoned."""
        assert self._file is not None
        os.fchmod(self._file, 0o644)  # whatever the umask, other users of a shared ledger read it
        while content:
            content = content[os.write(self._file, content) :]
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return os.fstat(self._file).st_nlink > 0

    def follow(self, account: Account) -> None:
        """Has the account write what the session holds into the file, whenever that changes."""
        if self._file is not None:
            self._account = account
            account.publish(self._file, HELD_OFFSET)

    def keep_across_exec(self) -> None:
        """The claim then lasts until the program that replaces this one ends."""
        if self._file is not None:
            os.set_inheritable(self._file, True)
            self._file = None

    def release(self) -> None:
        with _lock:
            if self._file is not None:
                with contextlib.suppress(OSError):
                    os.unlink(self._path)
                self._close()

    def __del__(self) -> None:
        if self._file is not None:
            self.release()

    def _close(self) -> None:
        file, self._file = self._file, None
        if self._account:
            self._account.publish(-1, 0)
        if file is not None:
            with contextlib.suppress(OSError):
                os.close(file)


@atexit.register
def _release_all() -> None:
    for holding in list(_holdings):
        holding.release()


def _after_fork_in_child() -> None:
    # The child shares each lock, which would then outlive a parent that is killed.
    for holding in list(_holdings):
        holding._close()
    _lock.release()


os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_after_fork_in_child
)
