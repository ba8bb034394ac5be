"""Where a model came from, kept so that loading it again gives the very same weights."""

import contextlib
import hashlib
import mmap
import os
import shutil
import stat
import tempfile
import weakref
from pathlib import Path
from typing import Any

import numpy
import onnxruntime

from ortrocm.errors import OrtRocmError
from ortrocm.model.outline import Outline, read_outline
from ortrocm.ort import c_api

# An open file stays readable after it is deleted or replaced. Beyond this many, a model is
# copied before it is unloaded.
_MOST_OPEN_FILES = 64
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class ModelChanged(OrtRocmError):
    """The same weights cannot be had again."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"This session must load its model again, but {reason}. Make a new one.")
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return OrtRocmError, self.args


class _Descriptor:
    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False


_descriptors: "weakref.WeakValueDictionary[tuple[int, int], _Descriptor]"
_descriptors = weakref.WeakValueDictionary()


class _File:
    def __init__(self, path: str) -> None:
        self.path, self.status = path, os.stat(path)
        if not stat.S_ISREG(self.status.st_mode):
            raise OSError(f"{path} is not a plain file")
        self.digest: bytes | None = None
        inode = self.status.st_dev, self.status.st_ino
        self._descriptor = _descriptors.get(inode)
        if not self._descriptor and len(_descriptors) < _MOST_OPEN_FILES:
            self._descriptor = _descriptors[inode] = _Descriptor(path)

    @property
    def is_open(self) -> bool:
        return self._descriptor is not None

    def is_in_place(self) -> bool:
        try:
            return self._is_unchanged(os.stat(self.path), moved=False)
        except OSError:
            return False

    def is_kept(self) -> bool:
        """Whether its old content can still be read, wherever the path now leads."""
        with contextlib.suppress(OSError):
            if self._descriptor:
                now = os.fstat(self._descriptor.number)
                at_path = os.path.exists(self.path) and os.path.samestat(now, os.stat(self.path))
                return self._is_unchanged(now, moved=not at_path)
        return self.is_in_place()

    def copy_to(self, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self._readable_path, target)

    def read_digest(self) -> bytes:
        digest = hashlib.sha256()
        with open(self._readable_path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
        return digest.digest()

    @property
    def _readable_path(self) -> str:
        return f"/proc/self/fd/{self._descriptor.number}" if self._descriptor else self.path

    def _is_unchanged(self, now: os.stat_result, *, moved: bool) -> bool:
        def same(*fields: str) -> bool:
            return all(getattr(now, name) == getattr(self.status, name) for name in fields)

        # `cp -p` puts the modification time back, but not the time of change. That one also moves
        # when a file is renamed, linked or given other permissions.
        explained = moved or not same("st_nlink", "st_mode", "st_uid", "st_gid")
        if not same("st_dev", "st_ino", "st_size"):
            return False
        if same("st_mtime_ns") and (explained or same("st_ctime_ns")):
            return True
        if self.digest and self.digest == self.read_digest():
            self.status = now
            return True
        self.digest = None
        return False


class _Folder:
    """Removed with this object, but not by a forked child."""

    def __init__(self) -> None:
        self.path = tempfile.mkdtemp(prefix="ortrocm-")
        weakref.finalize(self, self._remove, self.path, os.getpid())

    @staticmethod
    def _remove(path: str, maker: int) -> None:
        if os.getpid() == maker:
            shutil.rmtree(path, ignore_errors=True)


class ModelSource:
    def __init__(self, model: str | bytes, options: Any, own_folder: _Folder | None = None) -> None:
        self.given, self.outline = model, Outline(readable=False)
        self.name = "" if isinstance(model, bytes) else os.path.basename(model)
        self._options, self._own_folder = options, own_folder
        self._files: dict[str, _File] = {}  # by their paths from the model's folder
        self._lost: str | None = None
        self._folder = ""
        try:
            self._find_files(model)
        except (OSError, ValueError) as error:  # if it matters now, ONNX Runtime will say so
            self._lost = f"its weights did not all come from files that can be read again: {error}"
        self.size = sum(file.status.st_size for file in self._files.values())
        self.size += len(model) if isinstance(model, bytes) else 0

    @property
    def label(self) -> str:
        return os.path.join(self._folder, self.name) if self.name else "a model from bytes"

    def reads_ep_context(self) -> bool:
        return "EPContext" in self.outline.operators

    def writes_ep_context(self) -> bool:
        return c_api.config_entry(self._options, "ep.context_enable") == "1"

    def first(self) -> str | bytes:
        """What to load. A provider may read external weights later, from another working folder."""
        return (
            self._files[self.name].path if self.name and self.outline.external_files else self.given
        )

    def weights_in_place(self) -> bool:
        moved = isinstance(self.given, bytes) and self._weights_folder() != self._folder
        return not moved and all(f.is_in_place() for n, f in self._files.items() if n != self.name)

    def confirm(self) -> None:
        """Call it after the first load, which may have raced with a writer."""
        if changed := self._displaced():
            self._lost = f"{changed[0].path} changed while it was being loaded"

    def remember_content(self) -> None:
        """For a session that a mere `touch` would otherwise end. It reads every byte."""
        with contextlib.suppress(OSError):
            for file in self._files.values():
                digest = file.read_digest()
                file.digest = digest if file.is_in_place() else None

    def obstacle(self) -> str | None:
        """Why the same weights cannot be had again, if they cannot."""
        if lost := [file.path for file in self._files.values() if not file.is_kept()]:
            return f"{lost[0]} has changed since the session was made"
        if self._options_hold_weights():
            return "its SessionOptions hold initializers, which the program may have freed since"
        return self._lost

    def outlasting_deletion(self) -> "ModelSource":
        """Itself if its files are held open or are its own, else a copy. May raise ModelChanged."""
        if self._own_folder or all(file.is_open for file in self._files.values()):
            return self
        path, folder = self._copy()
        self.check(copied=True)
        return ModelSource(path, self._options, folder)

    def again(self) -> tuple[str | bytes, _Folder | None]:
        """What to load, and a folder to keep while it is loaded. Call `check` afterwards."""
        self.check(copied=True)
        if isinstance(self.given, str):
            if not self._displaced():
                return self._files[self.name].path, None
        elif not self._files or self.weights_in_place():
            return self.given, None
        return self._copy()

    def check(self, *, copied: bool) -> None:
        if reason := self.obstacle():
            raise ModelChanged(reason)
        if not copied and (changed := self._displaced()):
            raise ModelChanged(f"{changed[0].path} changed while it was being loaded")

    def _find_files(self, model: str | bytes) -> None:
        if isinstance(model, bytes):
            self.outline = read_outline(model)
            self._folder = self._weights_folder() if self.outline.external_files else ""
        else:
            self._folder = os.path.dirname(Path(model).absolute())
            self._files[self.name] = _File(os.path.join(self._folder, self.name))
            with (
                open(model, "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                self.outline = read_outline(content)
        for name in sorted(self.outline.external_files):
            self._files[name] = _File(os.path.join(self._folder, name))

    def _weights_folder(self) -> str:
        """Where ONNX Runtime looks for the external weights of a model that is given as bytes."""
        return str(Path(c_api.config_entry(self._options, _WEIGHTS_FOLDER) or "").absolute())

    def _displaced(self) -> list[_File]:
        return [file for file in self._files.values() if not file.is_in_place()]

    def _copy(self) -> tuple[str, _Folder]:
        moved = next(iter(self._displaced() or self._files.values())).path
        outside = any(os.path.isabs(name) or ".." in Path(name).parts for name in self._files)
        if outside or c_api.config_entry(self._options, _WEIGHTS_FOLDER):
            raise ModelChanged(f"{moved} is no longer where ONNX Runtime would look for it")
        try:
            folder = _Folder()
            model = Path(folder.path, self.name or "model-from-bytes.onnx")
            if isinstance(self.given, bytes):
                model.write_bytes(self.given)
            for name, file in self._files.items():
                file.copy_to(Path(folder.path, name))
        except OSError as error:
            raise ModelChanged(f"{moved} has gone, and a copy cannot be made: {error}") from error
        return str(model), folder

    def _options_hold_weights(self) -> bool:
        """SessionOptions point into the caller's arrays, and show it only by refusing a name."""
        if c_api.obstacle() or not self.outline.initializers:
            return False
        probe, names = c_api.OptionsCopy(self._options), list(set(self.outline.initializers))
        array = numpy.zeros(1, numpy.uint8)
        value = onnxruntime.OrtValue.ortvalue_from_numpy(array)
        try:
            probe.add_external_initializers(names, [value] * len(names))
            for name in names:
                probe.add_initializer(name, value)
            files = list(self.outline.external_files)
            if files and hasattr(probe, "add_external_initializers_from_files_in_memory"):
                count = len(files)
                probe.add_external_initializers_from_files_in_memory(
                    files, [array] * count, [1] * count
                )
        except RuntimeError:
            return True
        return False
