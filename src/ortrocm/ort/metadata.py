"""Copies of a session's metadata.

ONNX Runtime's own objects keep the native session, and all its GPU memory, alive for as long as a
program holds `session.get_inputs()[0]`.
"""

import copy
from typing import Any

_FIELDS = {
    "NodeArg": ("name", "type", "shape"),
    "ModelMetadata": (
        *("producer_name", "graph_name", "domain", "description", "graph_description"),
        *("version", "custom_metadata_map"),
    ),
}


class Detached:
    """Passes `isinstance` checks for the class that it stands in for."""

    def __init__(self, original: Any) -> None:
        self._kind, self._fields = type(original), dict[str, Any]()
        for name in ("__str__", *_FIELDS[self._kind.__name__]):
            try:
                self._fields[name] = str(original) if name == "__str__" else getattr(original, name)
            except UnicodeDecodeError as error:  # as in stock, only whoever reads it is told
                self._fields[name] = error.with_traceback(None)
        # Every run reads `name`, and __getattr__ is slow. Text cannot be changed, so needs no copy.
        vars(self).update((k, v) for k, v in self._fields.items() if type(v) is str and k[0] != "_")

    def __getattr__(self, name: str) -> Any:
        if name not in (fields := vars(self).get("_fields", {})):
            raise AttributeError(name)
        # The originals hand out a new list or dict each time, and callers change theirs.
        if isinstance(value := copy.copy(fields[name]), UnicodeDecodeError):
            raise value
        return value

    def __dir__(self) -> list[str]:
        return list(_FIELDS[self._kind.__name__])

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def __repr__(self) -> str:
        return str(self._fields["__str__"])


def copies(native: Any) -> dict[str, Any]:
    """By the names of the attributes that ONNX Runtime's session keeps them in."""
    return {
        "_inputs_meta": [Detached(argument) for argument in native.inputs_meta],
        "_outputs_meta": [Detached(argument) for argument in native.outputs_meta],
        "_overridable_initializers": [Detached(a) for a in native.overridable_initializers],
        "_model_meta": Detached(native.model_meta),
    }
