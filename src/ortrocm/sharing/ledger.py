"""The folder in which processes record their claims on GPUs."""

import contextlib
import errno
import fcntl
import logging
import os
import stat
import time
from collections.abc import Iterator

from ortrocm import settings
from ortrocm.sharing import claim
from ortrocm.sharing.claim import Claim
from ortrocm.sharing.holding import Holding

log = logging.getLogger(__name__)

_LOCK_PATIENCE = 5  # seconds; a holder that is running needs a few milliseconds
_ATTEMPTS = 100
_ADVICE = "Point ORTROCM_LEDGER_DIR at a local folder that you can write to."


class LedgerError(Exception):
    """The ledger cannot be used. The text gives the cause and the fix."""


class Ledger:
    def __init__(self, path: str, folder: int) -> None:
        self._path, self._folder = path, folder

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        deadline = time.monotonic() + _LOCK_PATIENCE
        while not _try_lock(self._folder, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise LedgerError(
                    f"{self._path} has been locked for {_LOCK_PATIENCE} s, probably by a stopped "
                    "process. `lslocks` names it; continue or end it."
                )
            time.sleep(0.002)
        try:
            yield
        finally:
            fcntl.flock(self._folder, fcntl.LOCK_UN)

    def read(self, except_for: Holding | None = None) -> tuple[list[Claim], list[str]]:
        """The live claims, and what is wrong with any that cannot be read. Sweeps out the dead."""
        claims, problems = [], []
        for name in os.listdir(self._folder):
            if except_for and name == except_for.name:
                continue
            try:
                if name.endswith(claim.SUFFIX) and (found := self._read_claim(name)):
                    claims.append(found)
            except FileNotFoundError:
                pass
            except (OSError, ValueError) as error:
                reason = (
                    f"cannot be read: {error.strerror}" if isinstance(error, OSError) else error
                )
                problems.append(
                    f"{self._path}/{name} {reason}. It counts until the process that holds it ends."
                )
        return claims, problems

    def record(self, new: Claim) -> Holding:
        for _ in range(_ATTEMPTS):
            name = f"{new.gpu}-{new.pid}-{os.urandom(6).hex()}{claim.SUFFIX}"
            holding = Holding(self._folder, f"{self._path}/{name}")
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(holding.release)
                if holding.establish(claim.encode(new)):
                    on_failure.pop_all()
                    return holding
        raise LedgerError(f"Claims in {self._path} vanish as they are made. {_ADVICE}")

    def _read_claim(self, name: str) -> Claim | None:
        try:
            file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._folder)
        except OSError as error:
            if error.errno not in (errno.ELOOP, errno.ENXIO):
                raise
            log.warning("%s/%s is not a plain file, so it is no claim", self._path, name)
            return None
        try:
            if not _try_lock(file, fcntl.LOCK_SH):
                return claim.decode(os.read(file, claim.LARGEST_FILE + 1))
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
    try:
        if create:
            with contextlib.suppress(FileExistsError):
                os.makedirs(path, 0o777 if shared else 0o700)
        opened = os.open(path, os.O_RDONLY | os.O_DIRECTORY | (0 if shared else os.O_NOFOLLOW))
        try:
            if not shared:
                _require_private(path, os.fstat(opened))
            yield Ledger(path, opened)
        finally:
            os.close(opened)
    except OSError as error:
        raise LedgerError(f"Cannot use the ledger {path}: {error.strerror}. {_ADVICE}") from error


def current_claims(except_for: Holding | None = None) -> tuple[list[Claim], list[str]]:
    """The claims and any problems, for reports. It neither creates the folder nor waits."""
    try:
        with open_ledger(create=False) as ledger:
            return ledger.read(except_for)
    except LedgerError as error:
        return [], [] if isinstance(error.__cause__, FileNotFoundError) else [str(error)]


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
