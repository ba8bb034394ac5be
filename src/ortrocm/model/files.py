"""A model's files, and whether they still hold what was first loaded. Only a digest proves that."""

import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

from ortrocm import _native

# An open file stays readable after it is deleted or replaced. Beyond this many, a model is
# copied before it is unloaded.
_MOST_OPEN_FILES = 64

State = tuple[int, ...]


class Descriptor:
    """Closed with this object."""

    def __init__(self, number: int) -> None:
        self.path = f"/proc/self/fd/{number}"
        weakref.finalize(self, os.close, number).atexit = False


_descriptors: "weakref.WeakValueDictionary[tuple[int, int], Descriptor]"
_descriptors = weakref.WeakValueDictionary()


class Reading:
    """Takes the digests of files in the background, while somebody else loads them."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = list(paths)
        self.states = list(map(_state, self._paths))
        self._digests = _native.Digests(list(map(os.fsencode, self._paths)))

    def finish(self) -> list[int | None]:
        """A file that cannot be read, or that has changed meanwhile, has None."""
        found = zip(self._paths, self.states, self._digests.result(), strict=True)
        return [digest if _state(path) == state else None for path, state, digest in found]


class ModelFile:
    def __init__(self, path: str) -> None:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{path} is not a plain file")
        self.path, self.size = path, status.st_size
        self.digest: int | None = None  # of what was first loaded
        self._latest: dict[str, tuple[State | None, int | None]] = {}  # state and digest, by path
        inode = status.st_dev, status.st_ino
        self._descriptor = _descriptors.get(inode)
        if not self._descriptor and len(_descriptors) < _MOST_OPEN_FILES:
            self._descriptor = _descriptors[inode] = Descriptor(os.open(path, os.O_RDONLY))

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def note_first_load(self, state: State | None, digest: int | None) -> None:
        self.digest = digest
        self._latest = dict.fromkeys(self._places(), (state, digest))

    def is_in_place(self) -> bool:
        return self._is_original(self.path, reread=False)

    def original(self, *, reread: bool = False) -> str | None:
        """A path at which the first content can still be read, wherever its own now leads.

        Without `reread`, a file whose times have not moved is taken to be unchanged. That is a
        guess: times are coarse, and a write through a mapping may not move them at all.
        """
        return next((p for p in self._places() if self._is_original(p, reread=reread)), None)

    def forget_changes(self) -> None:
        """A write through a mapping may have put the first content back, and moved no time."""
        for path, (_, digest) in list(self._latest.items()):
            if digest != self.digest:
                self._latest[path] = None, None

    def _places(self) -> list[str]:
        return [self._descriptor.path, self.path] if self._descriptor else [self.path]

    def _is_original(self, path: str, *, reread: bool) -> bool:
        state = _state(path)
        if self.digest is None or not state or state[0] != self.size:
            return False
        if reread or state != self._latest[path][0]:
            self._latest[path] = state, Reading([path]).finish()[0]
        return self._latest[path][1] == self.digest


class Folder:
    """A temporary one. It is removed with this object, but not by a forked child."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="ortrocm-")
        self._in_memory: list[Descriptor] = []
        weakref.finalize(self, self._remove, self.path, os.getpid())

    def copy_in(self, source: str, name: str) -> None:
        target = Path(self.path, name)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, target)

    def link_in(self, content: bytes, name: str) -> None:
        """Gives bytes a name in this folder, without writing them to the disk."""
        self._in_memory.append(file := Descriptor(os.memfd_create("ortrocm-model")))
        Path(file.path).write_bytes(content)
        Path(self.path, name).symlink_to(file.path)

    @staticmethod
    def _remove(path: str, maker: int) -> None:
        if os.getpid() == maker:
            shutil.rmtree(path, ignore_errors=True)


def is_in_memory(path: str) -> bool:
    """Whether the path leads to a pipe, or to a file of memfd_create, which the kernel names so."""
    return not os.path.isfile(path) or os.path.realpath(path).startswith("/memfd:")


def _state(path: str) -> State | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
