"""The tensors of a feed or an answer, and a walk over them that needs little memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from ortrocm.ort.private import NativeValue, native_value

Array = np.ndarray[Any, Any]

_CHUNK = 1 << 18  # Elements that are copied, or widened to float64, at a time.


def plain(value: Any) -> Any:
    """An OrtValue that is a tensor on the host becomes an array, if NumPy has its type."""
    native = native_value(value)
    is_tensor = isinstance(native, NativeValue) and native.has_value() and native.is_tensor()
    if is_tensor and native.device_name().lower() == "cpu":
        with contextlib.suppress(RuntimeError):  # NumPy lacks bfloat16, for one.
            return native.numpy()
    return value


def is_numeric(tensor: Array) -> bool:
    return tensor.dtype.kind in "fiub"


def is_constant(tensor: Array) -> bool:
    return all((chunk == tensor.flat[0]).all() for chunk in chunks([tensor]))


def tensors_in(value: Any) -> list[Array]:
    """The tensors in a value, which may also be a sequence, a map, or an optional that is empty."""
    if isinstance(value, np.ndarray):
        return [value]
    if isinstance(value, dict):
        return [np.array(list(value), object), np.array(list(value.values()))]
    if isinstance(value, list) and all(isinstance(item, np.ndarray | dict) for item in value):
        return [array for item in value for array in tensors_in(item)]
    is_opaque = value is None or isinstance(native_value(value), NativeValue)
    return [] if is_opaque else [np.asarray(value)]


def chunks(tensors: list[Array]) -> Iterator[Array]:
    for elements in map(np.ravel, tensors):
        for start in range(0, elements.size, _CHUNK):
            yield elements[start : start + _CHUNK]
