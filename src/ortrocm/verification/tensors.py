"""The tensors of a feed or an answer, and a walk over them that needs little memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

_CHUNK = 1 << 18  # Elements that are copied, or widened to float64, at a time.


def tensors_in(value: Any) -> list[Array]:
    """The tensors in a value, which may also be a sequence, a map, or an optional that is empty."""
    if isinstance(value, np.ndarray):
        return [value]
    if isinstance(value, dict):
        return [np.array(list(value), object), np.array(list(value.values()))]
    if isinstance(value, list) and all(isinstance(item, np.ndarray | dict) for item in value):
        return [array for item in value for array in tensors_in(item)]
    return [] if value is None else [np.asarray(value)]


def chunks(tensors: list[Array]) -> Iterator[Array]:
    for elements in map(np.ravel, tensors):
        for start in range(0, elements.size, _CHUNK):
            yield elements[start : start + _CHUNK]
