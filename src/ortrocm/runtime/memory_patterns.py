"""Turns ONNX Runtime's memory patterns off for one session."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import onnxruntime

_lock = threading.Lock()
_borrowers: dict[int, int] = {}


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
