"""Compiled programs on disk. docs/migraphx.md describes the format.

An entry is a folder that is written under another name and then renamed, so it is there whole or
not at all. Reading takes no lock. Every function here may raise OSError.
"""

import contextlib
import dataclasses
import errno
import fcntl
import hashlib
import itertools
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from ortrocm.compiling import cache_lock
from ortrocm.compiling.cache_notes import MALFORMED, Notes, Tally
from ortrocm.settings import CacheSettings
from ortrocm.sizes import GIB, format_size

FORMAT = 1  # raise it when an entry's files change, or what goes into a key
DEFAULT_LIMIT = 16 * GIB
_PROGRAM, _RECORD = "program.mxr", "entry.json"
_SECOND_TRY = "second-try"
_PASS = ".passed"
_UPLOADS = "uploads.json"
_NAME = re.compile(r"([0-9a-f]{64})(\.lock|\.[0-9a-f]+\.part)?")
_CHUNK = 2**20
# A full cache is emptied to this share of its limit, so that the next stores need no count.
_LOW_WATER = 0.9
_LONGEST_WRITE = 3600  # seconds


class Damaged(Exception):
    """An entry is not as it was written."""


@dataclass(frozen=True)
class Label:
    """What an entry is, for people. It has no part in finding one."""

    model: str
    shapes: dict[str, list[int]]
    target: str
    precision: str | None


@dataclass(frozen=True)
class Entry:
    key: str
    size: int
    last_used: float
    label: Label | None  # None if it is damaged


class CacheFolder:
    def __init__(self, path: Path, settings: CacheSettings) -> None:
        self._path, self._settings = path, settings
        self.notes = Notes(path)

    def has(self, key: str) -> bool:
        return (self._path / key).exists()

    @contextlib.contextmanager
    def program(self, key: str) -> Iterator[str | None]:
        """A path to the very file that has been checked, or None if there is no such entry."""
        entry = self._path / key
        if not entry.exists():
            yield None
            return
        with contextlib.ExitStack() as stack:
            try:
                record = json.loads((entry / _RECORD).read_bytes())
                file = stack.enter_context((entry / _PROGRAM).open("rb"))
                if (record["key"], record["sha256"]) != (key, digest_of_file(file)):
                    raise Damaged("its checksum is wrong")
            except PermissionError:  # it is another user's, and may be good
                raise
            except (OSError, *MALFORMED):
                raise Damaged("its files are not whole") from None
            with contextlib.suppress(OSError):  # the folder may be read-only
                os.utime(entry)
            yield _path_of(file.fileno())

    def lock(self, key: str) -> cache_lock.CompileLock:
        return cache_lock.CompileLock(self._path / f"{key}.lock")

    def is_second_try(self, key: str) -> bool:
        """Whether this entry has replaced one that MIGraphX could not load."""
        return (self._path / key / _SECOND_TRY).exists()

    def store(
        self, key: str, label: Label, save: Callable[[str], bool], *, second_try: bool = False
    ) -> None:
        """`save` writes the program to a path, and says whether it could."""
        mode = stat.S_IMODE(self._path.stat().st_mode)
        with self._part(key, mode) as part:
            program = part / _PROGRAM
            program.touch(mode & 0o666)
            if not save(str(program)):
                raise OSError(errno.EIO, "MIGraphX could not write to it; is the disk full?")
            with program.open("rb") as file:
                record = {"key": key, "sha256": digest_of_file(file), **dataclasses.asdict(label)}
            (part / _RECORD).touch(mode & 0o666)
            (part / _RECORD).write_text(json.dumps(record))
            if second_try:
                (part / _SECOND_TRY).touch(mode & 0o666)
            with self.notes.tally() as tally:
                self._make_room(_size(part), tally)
                _remove(self._path / key)  # a damaged one
                try:
                    part.rename(self._path / key)
                except OSError as error:
                    if error.errno != errno.ENOTEMPTY:  # else another process has just stored it
                        raise

    def read_uploads(self, key: str) -> Any:
        return json.loads((self._path / key / _UPLOADS).read_bytes())

    def write_uploads(self, key: str, uploads: object) -> None:
        """They are in the entry, so that they go when the program does."""
        (path := self._path / key / _UPLOADS).touch(self._path.stat().st_mode & 0o666)
        path.write_text(json.dumps(uploads))

    def has_pass(self, key: str, name: str) -> bool:
        return (self._path / key / f"{name}{_PASS}").exists()

    def add_pass(self, key: str, name: str) -> None:
        """An empty file in the entry, so that it goes when the program does."""
        (self._path / key / f"{name}{_PASS}").touch(self._path.stat().st_mode & 0o666)

    def entries(self) -> list[Entry]:
        """The most recently used first."""
        found = []
        for key, path in self._named(lambda suffix: not suffix):
            with contextlib.suppress(FileNotFoundError):  # another process has just dropped it
                found.append(Entry(key, _size(path), path.stat().st_mtime, _label(path)))
        return sorted(found, key=lambda entry: entry.last_used, reverse=True)

    def clear(self) -> list[Entry]:
        """Returns those that have gone."""
        self._sweep()
        entries = self.entries()
        for entry in entries:
            _remove(self._path / entry.key)
        self.notes.prune(older_than=0)
        self.notes.forget_tally()
        return entries

    def limit(self, used: int) -> int | None:
        """`used`: what the cache has on the disk now."""
        asked, disk = self._settings.limit, shutil.disk_usage(self._path)
        if asked.explicit or asked.unlimited:
            return asked.bytes_of(disk.total)
        return min(DEFAULT_LIMIT, (disk.free + used) // 2)

    @contextlib.contextmanager
    def _part(self, key: str, mode: int) -> Iterator[Path]:
        """An empty folder of this writer's own. It takes over one that a killed writer has left."""
        for number in itertools.count():
            part = self._path / f"{key}.{number:x}.part"
            try:
                part.mkdir(mode)
                is_new = True
            except FileExistsError:
                is_new = False
            with _unless_in_use(part, without_locks=is_new) as is_ours:
                if not (is_ours and (is_new or os.access(part, os.W_OK))):
                    continue
                for leftover in part.iterdir():
                    _remove(leftover)
                before = part.stat()
                try:
                    yield part
                finally:
                    if _is_at(part, before):  # once it is renamed, the name may be another's
                        _remove(part)
                return

    def _make_room(self, size: int, tally: Tally) -> None:
        """It reads the entries only if the tally is missing, or says that the cache is full."""
        if tally.used is not None:
            limit = self.limit(tally.used + size)
            if limit is None or tally.used + size <= limit:
                tally.used += size
                return
        self._sweep()
        self.notes.prune()
        entries = self.entries()
        used = size + sum(entry.size for entry in entries)
        if (limit := self.limit(used)) is not None and used > limit:
            if size > limit:
                raise OSError(
                    errno.EFBIG,
                    f"the program takes {format_size(size)}, and the cache's limit is "
                    f"{format_size(limit)}; ORTROCM_CACHE_LIMIT sets it",
                )
            while used > limit or (entries and used - entries[-1].size >= _LOW_WATER * limit):
                oldest = entries.pop()
                _remove(self._path / oldest.key)
                used -= oldest.size
        tally.used, tally.counted_at = used, time.time()

    def _sweep(self) -> None:
        """Removes what killed writers have left."""
        for key, path in self._named(bool):
            lock = self.lock(key)
            # In a shared folder it may be another user's.
            with contextlib.suppress(OSError), lock:
                if lock.take_if_free() and path.suffix == ".part":
                    is_old = time.time() - path.stat().st_mtime > _LONGEST_WRITE
                    with _unless_in_use(path, without_locks=is_old) as is_left:
                        if is_left:
                            _remove(path)

    def _named(self, has_suffix: Callable[[str], bool]) -> list[tuple[str, Path]]:
        matches = filter(None, map(_NAME.fullmatch, os.listdir(self._path)))
        return [(m[1], self._path / m[0]) for m in matches if has_suffix(m[2] or "")]


@contextlib.contextmanager
def open_folder(settings: CacheSettings, *, create: bool = True) -> Iterator[CacheFolder]:
    """It is used by its descriptor, so it cannot be swapped for another once it is checked."""
    assert settings.folder
    if not os.path.isabs(settings.folder):
        raise OSError(errno.ENOENT, "this user has no home folder")
    root = Path(settings.folder)
    path = root / f"migraphx-v{FORMAT}"
    if create:
        root.mkdir(0o700, parents=True, exist_ok=True)
    if not settings.named:
        _require_private(root, root.stat())
    if create:  # a folder that the user has named and opened to others stays open
        path.mkdir(stat.S_IMODE(root.stat().st_mode) if settings.named else 0o700, exist_ok=True)
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if not settings.named:
            _require_private(path, os.fstat(descriptor))
        yield CacheFolder(Path(_path_of(descriptor)), settings)
    finally:
        os.close(descriptor)


def digest_of_file(file: BinaryIO) -> str:
    digest = hashlib.sha256()
    while chunk := file.read(_CHUNK):
        digest.update(chunk)
    return digest.hexdigest()


def _require_private(path: Path, status: os.stat_result) -> None:
    if status.st_uid != os.geteuid():
        raise OSError(errno.EPERM, f"{path} belongs to uid {status.st_uid}")
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise OSError(errno.EPERM, f"other users can write to {path}; remove it")


@contextlib.contextmanager
def _unless_in_use(part: Path, *, without_locks: bool) -> Iterator[bool]:
    """Whether the part is now locked for us. `without_locks` answers where there are none."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(part, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = _is_at(part, os.fstat(descriptor))
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        except OSError:
            is_ours = without_locks
        yield is_ours


def _is_at(path: Path, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), status)
    except FileNotFoundError:
        return False


def _path_of(descriptor: int) -> str:
    return f"/proc/self/fd/{descriptor}"


def _label(entry: Path) -> Label | None:
    try:
        record = json.loads((entry / _RECORD).read_bytes())
        shapes = {name: list(map(int, shape)) for name, shape in record["shapes"].items()}
        precision = record["precision"] and str(record["precision"])
        return Label(str(record["model"]), shapes, str(record["target"]), precision)
    except (OSError, *MALFORMED):
        return None


def _size(entry: Path) -> int:
    return sum(file.stat().st_size for file in (entry.glob("*") if entry.is_dir() else [entry]))


def _remove(path: Path) -> None:
    with contextlib.suppress(FileNotFoundError):
        if stat.S_ISDIR(path.lstat().st_mode):
            shutil.rmtree(path)
        else:
            path.unlink()
