"""ONNX Runtime's own variables, which it reads each time that a model is loaded.

Programs set one, such as ORT_MIGRAPHX_FP16_ENABLE, for a single session. A model that is loaded
again must find them as they were, while other threads go on finding them as they are.
"""

import functools
import os
from collections.abc import Callable
from typing import TypeVar

from ortrocm import _native, installation
from ortrocm.ort import PYTHON_MODULE

T = TypeVar("T")
Variables = dict[bytes, bytes]

# With this, ONNX Runtime discards a session's options, and ours with them. So it is never shown:
# `copying.from_model` applies it once, before a session is made.
CONFIG_FROM_MODEL = "ORT_LOAD_CONFIG_FROM_MODEL"
_READERS = [PYTHON_MODULE, "libonnxruntime", installation.PLUGIN_FILE]


def current() -> Variables:
    pairs = (os.fsencode(entry).partition(b"=") for entry in _native.environment())
    found = {name: value for name, _, value in pairs if name.startswith(b"ORT_")}
    found.pop(CONFIG_FROM_MODEL.encode(), None)
    return found


def call_with(variables: Variables, function: Callable[[], T]) -> T:
    """Calls the function, in which ONNX Runtime finds these variables and no others of its own."""
    _hook(_native.loader_generation())
    return _native.call_with_variables(variables, function)


@functools.lru_cache(maxsize=1)
def _hook(loader_generation: int) -> None:
    _native.hook_getenv(_READERS)
