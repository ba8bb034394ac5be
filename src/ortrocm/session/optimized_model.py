"""Keeps `optimized_model_filepath` working for a program that names no provider.

On stock that program runs on the CPU, and so gets a file that runs anywhere. MIGraphX cannot write
one at all, and the ROCm provider's has operators of its own.
"""

from typing import Any

from onnxruntime.capi import _pybind_state

from ortrocm.ort import c_api
from ortrocm.providers.options import CPU


def write_on_cpu(
    model: str | bytes, options: Any, disabled_optimizers: set[str], read_config_from_model: bool
) -> Any:
    """Writes the file, if one is asked for. Returns the options for the session itself."""
    valid = isinstance(options, _pybind_state.SessionOptions)
    if not (valid and options.optimized_model_filepath) or c_api.obstacle():
        return options
    if hasattr(options, "has_providers") and options.has_providers():  # it has named one after all
        return options
    for_file, for_session = c_api.OptionsCopy(options), c_api.OptionsCopy(options)
    for_file.enable_profiling, for_session.optimized_model_filepath = False, ""
    native = _pybind_state.InferenceSession(
        for_file, model, isinstance(model, str), read_config_from_model
    )
    native.initialize_session([CPU], [{}], disabled_optimizers)
    return for_session
