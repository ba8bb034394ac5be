"""Where a model came from, kept so that loading it again gives the very same weights."""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ortrocm.errors import OrtRocmError
from ortrocm.lazy import cached_property
from ortrocm.model.files import Folder, ModelFile, Reading, is_in_memory
from ortrocm.model.outline import Outline, read_outline
from ortrocm.ort import c_api, session_options

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_NAME_OF_BYTES = "model-from-bytes.onnx"


class ModelChanged(OrtRocmError):
    """A model that is loaded again would not be the same."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"This session must load its model again, but {reason}. Make a new one.")
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return OrtRocmError, self.args


class ModelSource:
    """It starts to take its files' digests at once. Load `first()`, and then call `confirm()`."""

    def __init__(self, model: str | bytes, options: Any, own_folder: Folder | None = None) -> None:
        self.given, self.outline = model, Outline(readable=False)
        self.name = "" if isinstance(model, bytes) else os.path.basename(model)
        self._options, self._own_folder = options, own_folder
        self._files: dict[str, ModelFile] = {}  # by their paths from the model's folder
        self._in_memory = isinstance(model, bytes) or is_in_memory(model)
        self._lost: str | None = None
        self._folder = ""
        try:
            self._find_files(model)
        except (OSError, ValueError) as error:  # if it matters now, ONNX Runtime will say so
            self._lost = f"its weights did not all come from files that can be read again: {error}"
        self._reading: Reading | None = Reading(file.path for file in self._files.values())
        self.size = sum(file.size for file in self._files.values())
        self.size += len(model) if isinstance(model, bytes) else 0

    @property
    def label(self) -> str:
        return os.path.join(self._folder, self.name) if self.name else "a model from bytes"

    def reads_ep_context(self) -> bool:
        return "EPContext" in self.outline.operators

    def writes_ep_context(self) -> bool:
        return c_api.config_entry(self._options, "ep.context_enable") == "1"

    def has_weights_from_memory(self) -> bool:
        """Such weights may have been decrypted, and may not be meant for any disk."""
        return self._in_memory or self._options_hold_weights

    def first(self) -> str | bytes:
        """What to load. A provider may read external weights later, from another working folder."""
        return (
            self._files[self.name].path if self.name and self.outline.external_files else self.given
        )

    def confirm(self) -> None:
        """Waits for the digests. The first load may have raced with a writer."""
        reading, self._reading = self._reading, None
        if not reading:
            return
        found = zip(self._files.values(), reading.states, reading.finish(), strict=True)
        for file, state, digest in found:
            file.note_first_load(state, digest)

    def weights_in_place(self) -> bool:
        moved = isinstance(self.given, bytes) and self._weights_folder() != self._folder
        return not moved and all(f.is_in_place() for n, f in self._files.items() if n != self.name)

    def obstacle(self, *, reread: bool = False) -> str | None:
        """Why the same weights cannot be had again, if they cannot. `reread` trusts no times."""
        if self._reading:  # it is being loaded for the first time
            return None
        if lost := [f.path for f in self._files.values() if not f.original(reread=reread)]:
            return _has_changed(lost[0])
        if self._options_hold_weights:
            return "its SessionOptions hold initializers, which the program may have freed since"
        return self._lost

    def forget_changes(self) -> None:
        """Has the files that were found changed read again, before a call is failed for them."""
        for file in self._files.values():
            file.forget_changes()

    def outlasting_deletion(self) -> "ModelSource":
        """Itself if its files are held open or are its own, else a copy. May raise ModelChanged."""
        if reason := self.obstacle(reread=True):
            raise ModelChanged(reason)
        if self._own_folder or all(file.is_open for file in self._files.values()):
            return self
        model, folder = self._copy()
        with self._checking(folder):
            copy = ModelSource(model, self._options, folder)
            copy.confirm()
        return copy

    @contextlib.contextmanager
    def again(self) -> Iterator[tuple[str | bytes, Folder | None]]:
        """What to load within the block, and a folder to keep for as long as that stays loaded.

        Raises ModelChanged, at the latest as the block ends, unless it was the first content.
        """
        if reason := self.obstacle():
            raise ModelChanged(reason)
        model: str | bytes
        folder = None
        if isinstance(self.given, str) and not self._displaced():
            model = self._files[self.name].path
        elif isinstance(self.given, bytes) and (not self._files or self.weights_in_place()):
            model = self.given
        else:
            model, folder = self._copy()
        with self._checking(folder):
            yield model, folder

    @contextlib.contextmanager
    def _checking(self, copy: Folder | None) -> Iterator[None]:
        """Checks the digests of the files, or of their copies, which the block reads."""
        reading = Reading(os.path.join(copy.path if copy else self._folder, n) for n in self._files)
        try:
            yield
        finally:  # a changed file is also the true cause of a load that has failed
            for file, digest in zip(self._files.values(), reading.finish(), strict=True):
                if digest != file.digest:
                    raise ModelChanged(_has_changed(file.path))

    def _find_files(self, model: str | bytes) -> None:
        if isinstance(model, bytes):
            self.outline = read_outline(model)
            self._folder = self._weights_folder() if self.outline.external_files else ""
        else:
            self._folder = os.path.dirname(Path(model).absolute())
            self._files[self.name] = ModelFile(os.path.join(self._folder, self.name))
            with (
                open(model, "rb") as file,
                mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
            ):
                self.outline = read_outline(content)
        for name in sorted(self.outline.external_files):
            self._files[name] = ModelFile(os.path.join(self._folder, name))

    def _weights_folder(self) -> str:
        """Where ONNX Runtime looks for the external weights of a model that is given as bytes."""
        return str(Path(c_api.config_entry(self._options, _WEIGHTS_FOLDER) or "").absolute())

    def _displaced(self) -> list[ModelFile]:
        return [file for file in self._files.values() if not file.is_in_place()]

    def _copy(self) -> tuple[str, Folder]:
        moved = next(iter(self._displaced() or self._files.values())).path
        outside = any(os.path.isabs(name) or ".." in Path(name).parts for name in self._files)
        if outside or c_api.config_entry(self._options, _WEIGHTS_FOLDER):
            raise ModelChanged(f"{moved} is no longer where ONNX Runtime would look for it")
        try:
            folder = Folder()
            if isinstance(self.given, bytes):
                folder.link_in(self.given, _NAME_OF_BYTES)
            for name, file in self._files.items():
                if not (original := file.original()):
                    raise ModelChanged(_has_changed(file.path))
                if name == self.name and self._in_memory:
                    folder.link_in(Path(original).read_bytes(), name)
                else:
                    folder.copy_in(original, name)
        except OSError as error:
            raise ModelChanged(f"{moved} has gone, and a copy cannot be made: {error}") from error
        return os.path.join(folder.path, self.name or _NAME_OF_BYTES), folder

    @cached_property
    def _options_hold_weights(self) -> bool:
        names, files = set(self.outline.initializers), self.outline.external_files
        return session_options.hold_initializers(self._options, names, files)


def _has_changed(path: str) -> str:
    return f"{path} has changed since the session was made"
