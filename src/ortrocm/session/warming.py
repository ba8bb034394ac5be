"""The made-up inputs of InferenceSession.warm."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ortrocm.model.feeds import make_feed


def feed_for(shapes: Mapping[str, Sequence[int]], inputs: Sequence[Any]) -> dict[str, Any]:
    if not isinstance(shapes, Mapping):
        raise TypeError(f'warm() takes dicts like {{"input_ids": (8, 128)}}, not {shapes!r}.')
    for name, shape in shapes.items():
        if not (isinstance(shape, tuple | list) and all(map(_is_size, shape))):
            raise ValueError(
                f"warm() gives {name} the shape {shape!r}. Write whole numbers from 1 up, like "
                "(8, 128)."
            )
    lists = {name: list(map(int, shape)) for name, shape in shapes.items()}
    return make_feed(lists, inputs, given_by="warm()")


def _is_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0
