"""Makes ONNX Runtime load an AMD provider ahead of the user's model, and tries it out."""

import contextlib
import ctypes
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state

from ortrocm import installation
from ortrocm.hardware import libraries
from ortrocm.runtime import tiny_models
from ortrocm.runtime.options import MIGRAPHX, ROCM, Options

FILES = dict(zip((ROCM, MIGRAPHX), installation.PROVIDER_FILES, strict=True))


def load(provider: str) -> str | None:
    """Returns what is wrong if it cannot be loaded.

    Only ONNX Runtime can load a provider. It does so before it reads the options, so an unknown
    option stops it there, before the provider has made any call to HIP.
    """
    if libraries.loaded(FILES[provider]):
        return None
    with contextlib.suppress(Exception):
        _small_session(provider, {"ortrocm_load_only": ""})
    if libraries.loaded(FILES[provider]):
        return None
    try:  # ONNX Runtime only logs the loader's message, so ask the loader again
        ctypes.CDLL(f"{installation.package_folder()}/capi/{FILES[provider]}")
    except OSError as error:
        return str(error)
    return "ONNX Runtime did not load it"


def allocate_once(provider: str, device_index: int) -> None:
    """Has the provider take a little GPU memory and give it back. Nothing is compiled or run."""
    import numpy

    session = _small_session(provider, {"device_id": str(device_index)})
    _pybind_state.SessionIOBinding(session).bind_input("x", numpy.zeros(1, numpy.float32))


def _small_session(provider: str, options: Options) -> Any:
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1
    session = _pybind_state.InferenceSession(session_options, tiny_models.relu(), False, False)
    session.initialize_session([provider], [options], set())
    return session
