"""Keeps ONNX Runtime's arena close to what a model needs.

With kSameAsRequested the arena takes exactly what is asked for, but a cached block is useless to
a larger request, so growing inputs pile up dead blocks. Trimming before they do avoids that.
"""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import onnxruntime
from onnxruntime.capi._pybind_state import Fail

_lock = threading.Lock()
_borrowers: dict[int, int] = {}


def trim(native: Any, device_index: int) -> None:
    """The arena shrinks only at the end of a run, so start one that is already cancelled."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", f"gpu:{device_index}")
    options.terminate = True
    options.log_severity_level = 4
    try:
        native.run([native.outputs_meta[0].name], {}, options)
    except Fail as error:
        if "terminate" not in str(error):
            raise


def element_count(values: Iterable[Any]) -> int:
    count = 0
    for value in values:
        try:
            count += value.size
        except (AttributeError, TypeError):
            if isinstance(value, onnxruntime.OrtValue):
                count += math.prod(value.shape()) if value.has_value() and value.is_tensor() else 0
            elif isinstance(value, list | tuple):
                count += element_count(value)
            else:
                count += 1
    return count


@contextlib.contextmanager
def without_memory_patterns(options: Any) -> Iterator[Any]:
    """A memory pattern takes one more block for each shape, on top of the blocks it replaces.

    SessionOptions cannot be copied, so the caller's are changed until the last thread that is
    making a session from them has finished.
    """
    options = options or onnxruntime.SessionOptions()
    key = id(options)
    with _lock:
        borrowed = key in _borrowers or options.enable_mem_pattern
        if borrowed:
            _borrowers[key] = _borrowers.get(key, 0) + 1
            options.enable_mem_pattern = False
    try:
        yield options
    finally:
        with _lock:
            if borrowed and (remaining := _borrowers.pop(key) - 1):
                _borrowers[key] = remaining
            elif borrowed:
                options.enable_mem_pattern = True
