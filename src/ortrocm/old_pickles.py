"""Keeps pickles loadable that name a module by the path that it had in release 0.1."""

import importlib
import sys
import types
from typing import Any

_MOVED = {
    "ortrocm.planning.plan": "ortrocm.memory.plan",
    "ortrocm.runtime.out_of_memory": "ortrocm.memory.out_of_memory",
    "ortrocm.runtime.patching": "ortrocm.patching",
    "ortrocm.runtime.pool": "ortrocm.pool",
    "ortrocm.runtime.process_limit": "ortrocm.session.process_limit",
    "ortrocm.runtime.session": "ortrocm.session.inference_session",
}


class _Moved(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or self.__name__ not in _MOVED:
            raise AttributeError(name)
        return getattr(importlib.import_module(_MOVED[self.__name__]), name)


def register() -> None:
    """Python looks in sys.modules again once it has imported a module's parent package."""
    for name in ("ortrocm.planning", "ortrocm.runtime", *_MOVED):
        sys.modules.setdefault(name, _Moved(name))
