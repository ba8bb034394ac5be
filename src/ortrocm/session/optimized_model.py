"""Keeps `optimized_model_filepath` working for a program that names no provider.

On stock that program runs on the CPU, and so gets a file that runs anywhere. MIGraphX cannot write
one at all, and the ROCm provider's has operators of its own.
"""

from typing import Any

import onnxruntime

from ortrocm.ort import copying, private
from ortrocm.providers.options import CPU


def write_on_cpu(model: str | bytes, options: Any, disabled_optimizers: set[str]) -> Any:
    """Writes the file, if one is asked for. Returns the options for the session itself."""
    valid = isinstance(options, onnxruntime.SessionOptions)
    if not (valid and options.optimized_model_filepath) or copying.obstacle(options):
        return options
    if copying.has_providers(options):  # it has named one after all
        return options
    for_file, for_session = copying.copy(options), copying.copy(options)
    for_file.enable_profiling, for_session.optimized_model_filepath = False, ""
    native = private.parse(for_file, model)
    native.initialize_session([CPU], [{}], disabled_optimizers)
    return for_session
