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


def _copied(name: str) -> property:
    def get(detached: Any) -> Any:
        if name not in vars(detached):
            raise AttributeError(name)
        return copy.copy(vars(detached)[name])

    return property(get)


class Detached:
    """Passes `isinstance` checks for the class that it stands in for."""

    def __init__(self, original: Any) -> None:
        self._kind, self._text = type(original), str(original)
        vars(self).update((name, getattr(original, name)) for name in _FIELDS[self._kind.__name__])

    # The originals hand out a new list or dict each time, and callers change theirs.
    shape = _copied("shape")
    custom_metadata_map = _copied("custom_metadata_map")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def __repr__(self) -> str:
        return self._text


def copies(native: Any) -> dict[str, Any]:
    """By the names of the attributes that ONNX Runtime's session keeps them in."""
    return {
        "_inputs_meta": [Detached(argument) for argument in native.inputs_meta],
        "_outputs_meta": [Detached(argument) for argument in native.outputs_meta],
        "_overridable_initializers": [Detached(a) for a in native.overridable_initializers],
        "_model_meta": Detached(native.model_meta),
    }
