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
        self._kind, self._text = type(original), str(original)
        self._containers = {}
        for name in _FIELDS[self._kind.__name__]:
            value = getattr(original, name)
            if isinstance(value, list | dict):
                self._containers[name] = value
            else:
                setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        # The originals hand out a new list or dict each time, and callers change theirs.
        if name not in vars(self).get("_containers", ()):
            raise AttributeError(name)
        return copy.copy(self._containers[name])

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def __repr__(self) -> str:
        return self._text


def detach(session: Any) -> None:
    if type(session._model_meta) is Detached:
        return
    for name in ("_inputs_meta", "_outputs_meta", "_overridable_initializers"):
        setattr(session, name, [Detached(argument) for argument in getattr(session, name)])
    session._model_meta = Detached(session._model_meta)
