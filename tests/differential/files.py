"""The files that a session is loaded from, and the ways in which they change behind it.

Only ortrocm's files change. Stock has its own, because its MIGraphX provider reads external weights
again for each shape, and so would not show the answers of the model that was loaded.
"""

import os
from pathlib import Path

import onnx
from onnx import external_data_helper

from tests.differential import models

CHANGES = ("touch", "rewrite", "overwrite", "replace", "delete")


class ModelFiles:
    """A model's file, and the file of its external weights if it has any."""

    def __init__(self, folder, name, kind):
        self.model = Path(folder, f"{name}.onnx")
        # It leads to the weights. Their content is the only thing that a change can alter.
        self.weights = self.model if kind == "file" else Path(folder, f"{name}.onnx.data")
        self._contents = self._serialize(kind, sign=1)
        self._other_contents = self._serialize(kind, sign=-1)
        self._weights_displaced = False
        for path, content in self._contents.items():
            path.unlink(missing_ok=True)
            self._write(path, content)

    def change(self, how, of_weights):
        """Returns the file's path if that has destroyed the weights that the session loaded.

        A file that is deleted or replaced is not destroyed: whoever has it open can still read it.
        """
        path = self.weights if of_weights else self.model
        if how == "touch":
            path.touch()
        elif how == "rewrite":
            self._write(path, self._contents[path])
        elif how == "overwrite":
            self._write(path, self._other_contents[path])
        elif how == "replace":
            self._write(new := path.with_suffix(".new"), self._other_contents[path])
            new.replace(path)
        else:
            path.unlink(missing_ok=True)
        if path != self.weights or self._weights_displaced:
            return None
        self._weights_displaced = how in ("replace", "delete")
        return str(path) if how == "overwrite" else None

    def _serialize(self, kind, sign):
        model = onnx.load_from_string(models.serialized(kind))
        (weight,) = model.graph.initializer
        weight.raw_data = data = (sign * onnx.numpy_helper.to_array(weight)).tobytes()
        if self.weights == self.model:
            return {self.model: model.SerializeToString()}
        external_data_helper.set_external_data(weight, self.weights.name, 0, len(data))
        weight.ClearField("raw_data")
        return {self.model: model.SerializeToString(), self.weights: data}

    @staticmethod
    def _write(path, content):
        """Keeps the file's inode, size and modification time, as `cp -p` does.

        It does not truncate the file, which a timer's thread may be reading just now.
        """
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), "wb") as file:
            file.write(content)
        os.utime(path, (0, 0))
