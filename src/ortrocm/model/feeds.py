"""Makes up inputs for a model."""

import math
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ortrocm.sizes import format_size

_DTYPES = {"float": "float32", "double": "float64", "string": "str"}
_made_up: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()  # by id


def make_feed(
    shapes: dict[str, list[int]], inputs: Sequence[Any], length: int = 1, given_by: str = "--shape"
) -> dict[str, Any]:
    """A named dimension that one --shape gives holds for all inputs.

    Any other open dimension is 1 if it is a batch, and otherwise `length`.
    """
    by_name = {argument.name: argument for argument in inputs}
    dimensions = {a.shape[0]: 1 for a in inputs if a.shape and isinstance(a.shape[0], str)}
    for name, shape in shapes.items():
        if name not in by_name:
            raise ValueError(f"{given_by} names {name!r}, but the inputs are {', '.join(by_name)}.")
        declared = by_name[name].shape or [None] * len(shape)
        pairs = list(zip(declared, shape, strict=False))
        if len(declared) != len(shape) or any(isinstance(d, int) and d != n for d, n in pairs):
            raise ValueError(f"{given_by} gives {name} {shape}, but the model wants {declared}.")
        dimensions.update((d, size) for d, size in pairs if isinstance(d, str))

    def shape_of(argument: Any) -> list[int]:
        open_ended = [
            d if isinstance(d, int) else dimensions.get(d, length if axis else 1)
            for axis, d in enumerate(argument.shape)
        ]
        return shapes.get(argument.name, open_ended)

    feed = {argument.name: _values(argument, shape_of(argument)) for argument in inputs}
    _made_up.update((id(value), value) for value in feed.values())
    return feed


def is_made_up(feed: Mapping[str, Any]) -> bool:
    """Whether any of its arrays came from `make_feed`."""
    return any(id(value) in _made_up for value in feed.values())


def _values(argument: Any, shape: list[int]) -> Any:
    element = argument.type.removeprefix("tensor(").removesuffix(")")
    if (
        not element.startswith(("float", "double", "int", "uint", "bool", "string"))
        or "8e" in element
    ):
        raise ValueError(f"Cannot make up a {argument.type} for the input {argument.name!r}.")
    dtype = np.dtype(_DTYPES.get(element, element))
    # Linux would grant the memory, and kill the process as it is filled.
    size = math.prod(shape) * dtype.itemsize
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > ram // 2:
        raise ValueError(
            f"The input {argument.name!r} would take {format_size(size)} at {shape}, and this "
            f"machine has {format_size(ram)} for it and its copies. Give a smaller shape."
        )
    if dtype.kind == "f":
        return np.asarray(np.random.default_rng(0).random(shape, np.float32), dtype)
    return np.ones(shape, dtype)  # whole numbers are mostly indices and masks, for which 1 is valid
