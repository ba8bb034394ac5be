"""The folder in which processes record their claims on GPUs."""

import contextlib
import errno
import fcntl
import logging
import os
import stat
import time
from collections.abc import Iterator
from dataclasses import replace

from ortrocm import _native, settings
from ortrocm.sharing import claim, listing
from ortrocm.sharing.claim import Claim
from ortrocm.sharing.listing import Model
from ortrocm.text import printable

log = logging.getLogger(__name__)

_LOCK_PATIENCE = 5  # seconds; a holder that is running needs a few milliseconds
_BIRTHMARK = "created"
_PUT_BACK_TIME = 0.25  # seconds; a holder that is running needs 20 ms
_ADVICE = "Point ORTROCM_LEDGER_DIR at a local folder that you can write to."


class LedgerError(Exception):
    """The ledger cannot be used. The text gives the cause and the fix."""


class ClaimFile:
    """A claim of this process. It counts until it is released."""

    def __init__(self, content: Claim, native: _native.LedgerFile) -> None:
        self._content, self.native = content, native

    def rewrite(self, booked: int, expected: int, for_hip: int) -> None:
        # In place: a reader that listed the folder a moment ago would miss a file of another name.
        expected = min(expected, 2**63)
        new = replace(self._content, booked=booked, expected=expected, for_hip=for_hip)
        if new != self._content:
            self.native.write(claim.JSON_OFFSET, claim.encode(new)[claim.JSON_OFFSET :])
            self._content = new

    def watch(self) -> None:
        try:
            self.native.watch()
        except OSError as error:
            log.warning(
                "If this process's booking is removed from the ledger, it will not be put back at "
                "once. Raise the sysctl fs.inotify.max_user_instances. Watching it failed: %s",
                error.strerror,
            )

    def release(self) -> None:
        self.native.release()


class Ledger:
    def __init__(self, path: str, folder: int, is_private: bool) -> None:
        self.path, self._folder, self._is_private = path, folder, is_private

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        deadline = time.monotonic() + _LOCK_PATIENCE
        while not _try_lock(self._folder, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise LedgerError(
                    f"{self.path} has been locked for {_LOCK_PATIENCE} s, probably by a stopped "
                    "process. `lslocks` names it; continue or end it."
                )
            time.sleep(0.002)
        try:
            yield
        finally:
            fcntl.flock(self._folder, fcntl.LOCK_UN)

    def wait_if_new(self) -> None:
        """A ledger that looks new may just have been emptied, under bookings that will be back."""
        with contextlib.suppress(FileExistsError):
            os.close(os.open(_BIRTHMARK, os.O_CREAT | os.O_EXCL, 0o644, dir_fd=self._folder))
        age = time.time() - os.lstat(_BIRTHMARK, dir_fd=self._folder).st_mtime
        if abs(age) < _PUT_BACK_TIME:
            time.sleep(_PUT_BACK_TIME - age)

    def read(self) -> tuple[list[Claim], list[str]]:
        """The live claims, and what is wrong with any that cannot be read. Sweeps out the dead."""
        claims, problems = [], []
        for name in os.listdir(self._folder):
            try:
                if name.endswith(listing.SUFFIX):
                    self._read_listing(name, 0)
                elif name.endswith(claim.SUFFIX):
                    content = self._read_live(name, claim.LARGEST_FILE + 1)
                    claims += [] if content is None else [claim.decode(content)]
            except FileNotFoundError:
                pass
            except (OSError, ValueError) as error:
                reason = (
                    f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
                )
                path = printable(f"{self.path}/{name}")
                problems.append(f"{path} {reason}. It counts until the process that holds it ends.")
        return claims, problems

    def models(self) -> list[Model]:
        # For a moment, a listing that is being put back can be there twice.
        found = {
            (model.pid, model.pid_namespace, model.row.serial, model.gpu): model
            for name in os.listdir(self._folder)
            if name.endswith(listing.SUFFIX)
            for model in self._read_listing(name, listing.LARGEST_FILE)
        }
        return [found[key] for key in sorted(found)]

    def record(self, new: Claim) -> ClaimFile:
        return ClaimFile(new, self.new_file(new, claim.SUFFIX, claim.encode(new)))

    def new_file(self, owner: Claim, suffix: str, content: bytes) -> _native.LedgerFile:
        """This goes by the folder's path, and so works after the ledger has been closed."""
        stem = f"{owner.gpu}-{owner.pid}-"
        return _native.LedgerFile(os.fsencode(self.path), self._is_private, stem, suffix, content)

    def _read_listing(self, name: str, most: int) -> list[Model]:
        try:
            return listing.decode(self._read_live(name, most) or b"")
        except OSError as error:
            log.debug("Passing over %s/%s: %s", self.path, name, error.strerror)
            return []

    def _read_live(self, name: str, most: int) -> bytes | None:
        try:
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._folder)
        except OSError as error:
            if error.errno not in (errno.ELOOP, errno.ENXIO):
                raise
            log.warning("%s/%s is not a plain file, so it is no claim", self.path, name)
            return None
        try:
            if not _try_lock(file, fcntl.LOCK_SH):
                size = min(most, os.fstat(file).st_size)
                first, second = os.pread(file, size, 0), os.pread(file, size, 0)
                # If they differ, one of them may have met a write halfway.
                return first if first == second else os.pread(file, size, 0)
            with contextlib.suppress(OSError):  # in a shared folder it may be another user's
                os.unlink(name, dir_fd=self._folder)
            return None
        finally:
            os.close(file)


def folder() -> str:
    return settings.ledger_folder() or f"/dev/shm/ortrocm-{os.geteuid()}"


@contextlib.contextmanager
def open_ledger(*, create: bool = True) -> Iterator[Ledger]:
    """File errors within the block become LedgerError too."""
    shared = settings.ledger_folder()
    path = folder()
    _native.put_back_ledger_files()
    try:
        if create:
            with contextlib.suppress(FileExistsError):
                os.makedirs(path, 0o777 if shared else 0o700)
        opened = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (0 if shared else os.O_NOFOLLOW))
        try:
            if not shared:
                _require_private(path, os.fstat(opened))
            yield Ledger(path, opened, is_private=not shared)
        finally:
            os.close(opened)
    except OSError as error:
        raise LedgerError(f"Cannot use the ledger {path}: {error.strerror}. {_ADVICE}") from error


def current_claims() -> tuple[list[Claim], list[str]]:
    """The claims and any problems, for reports. It neither creates the folder nor waits."""
    try:
        with open_ledger(create=False) as ledger:
            return ledger.read()
    except LedgerError as error:
        return [], [] if isinstance(error.__cause__, FileNotFoundError) else [str(error)]


def current_models() -> list[Model]:
    """Of all processes, in order. `current_claims` tells what is wrong with the ledger."""
    try:
        with open_ledger(create=False) as ledger:
            return ledger.models()
    except LedgerError:
        return []


def _require_private(path: str, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        raise LedgerError(f"The ledger {path} belongs to uid {status.st_uid}, not you. {_ADVICE}")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise LedgerError(f"Others can write to the ledger {path}. Run: chmod 700 {path}")


def _try_lock(file: int, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
