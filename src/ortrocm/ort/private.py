"""The names that ortrocm takes from below ONNX Runtime's public interface."""

import functools
import os
from typing import Any

from onnxruntime.capi import _pybind_state

from ortrocm.ort import variables

NativeSession: Any = _pybind_state.InferenceSession


def parse(options: Any, model: str | bytes) -> Any:
    """A native session that has yet to be initialised, with these options whatever the model's."""
    make = functools.partial(NativeSession, options, model, isinstance(model, str), False)
    if variables.CONFIG_FROM_MODEL in os.environ:
        return variables.call_with(variables.current(), make)
    return make()
