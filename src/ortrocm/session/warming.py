"""InferenceSession.warm: a run on made-up inputs, whose programs are then kept."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from ortrocm.loading.loaded_model import LoadedModel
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


def run_and_keep(model: LoadedModel, output_names: Any, feed: Any, run_options: Any) -> Any:
    """It takes the place of LoadedModel.run, and so has the model's turn."""
    outputs = model.run(output_names, feed, run_options)
    if model.programs:
        model.programs.keep_warm()
    return outputs


def _is_size(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0
