"""Copies a SessionOptions, on any release where that loses nothing.

The C API copies all of one. Without it there is only the copy that a session gives of its own
options, which lacks attached providers and custom operators (`session_options` in
onnxruntime_pybind_state.cc, 1.17 to 1.23).
"""

import functools
import os
import threading
from typing import Any

import onnxruntime

from ortrocm import _native
from ortrocm.ort import c_api, private, variables

_EMPTY_MODEL = bytes.fromhex("0808 3a00 4202100e")  # IR version 8, an empty graph, opset 14
_lock = threading.RLock()


def has_providers(options: Any) -> bool:
    return hasattr(options, "has_providers") and bool(options.has_providers())


def obstacle(options: Any) -> str | None:
    """Why these options cannot be copied, or None. A copy can always be copied again."""
    if options is None or not (unknown := c_api.obstacle()):
        return None
    if loss := _lost_through_a_session(options):
        return f"{loss}, and {unknown}"
    if c_api.config_entry(options, "session.load_model_format") == "ORT":
        return f"they ask for the ORT format, and {unknown}"
    return None


def copy(options: Any) -> Any:
    """None stands for the default options."""
    if options is None:
        return onnxruntime.SessionOptions()
    if not c_api.obstacle():
        return c_api.OptionsCopy(options)
    with _lock:
        profiling = options.enable_profiling
        try:
            options.enable_profiling = False  # or the session would start a profile's file
            result = private.parse(options, _EMPTY_MODEL).session_options
        finally:
            options.enable_profiling = profiling
    result.enable_profiling = profiling
    return result


def from_model(options: Any, model: str | bytes) -> Any:
    """The options that stock would use under ORT_LOAD_CONFIG_FROM_MODEL=1.

    Those are the defaults and the model's `ort_config`. Of the caller's, only the providers and
    the custom operators count (FinalizeSessionOptions in inference_session.cc, 1.17 to 1.23).
    """
    given = options or onnxruntime.SessionOptions()
    read = functools.partial(private.NativeSession, given, model, isinstance(model, str), True)
    shown = {**variables.current(), variables.CONFIG_FROM_MODEL.encode(): b"1"}
    native = variables.call_with(shown, read)
    found = native.session_options
    if found.enable_profiling:
        os.unlink(native.end_profiling())
    if options is None or not _lost_through_a_session(options):
        return found
    merged = copy(options)
    for name, member in vars(onnxruntime.SessionOptions).items():
        if isinstance(member, property) and member.fset:
            setattr(merged, name, getattr(found, name))
    return merged


def _lost_through_a_session(options: Any) -> str | None:
    if has_providers(options):
        return "they have providers attached"
    if library := _custom_operator_library(_native.loader_generation()):
        return f"they may hold the custom operators of {library}"
    return None


@functools.lru_cache(maxsize=1)
def _custom_operator_library(loader_generation: int) -> str | None:
    """Options do not show their custom operators, but Python can add only a loaded library's."""
    found = (_native.library_loaded_as(p, "RegisterCustomOps") for p in _native.loaded_libraries())
    names = {os.path.basename(path) for path in found if path}
    return min(names - {os.path.basename(_native.__file__)}, default=None)


os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
