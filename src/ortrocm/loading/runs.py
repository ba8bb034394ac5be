"""Makes one run on a loaded model, and tells the allocator what to expect of it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import onnxruntime
from numpy import ndarray

from ortrocm.compiling.waiting import Patience
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.run_options import shrinking_our_gpu
from ortrocm.ort import private
from ortrocm.ort.run_entries import NO_SYNCHRONISE, config_entries

Shape = tuple[int, ...]

TERMINATED = "[ONNXRuntimeError] : 1 : FAIL : Exiting due to terminate flag being set to true."


def run_feed(
    model: LoadedModel,
    exclusive: bool,
    method: Callable[..., Any],
    output_names: Any,
    feed: Mapping[str, Any],
    run_options: Any,
    shapes: list[Shape] | None = None,
    evicts: bool = True,
) -> Any:
    """`shapes` are those of the feed's values, if the caller has them already."""
    if shapes is None:
        shapes = []
        for value in feed.values():  # before Python 3.12 a comprehension costs a call
            shapes.append(value.shape if type(value) is ndarray else shape_of(value))
    if run_options is None and (memory := model.memory) and not model.before_run:
        arguments = model, output_names, feed, None
        return memory.run(method, arguments, 0, shapes, exclusive, True, evicts)
    return run(
        model,
        exclusive,
        method,
        (model, output_names, feed),
        run_options,
        0,
        dict(zip(feed, shapes, strict=True)),
        evicts,
    )


def run(
    model: LoadedModel,
    exclusive: bool,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    run_options: Any,
    variant: int,
    by_name: dict[str, Shape],
    evicts: bool = True,
) -> Any:
    """Calls `function(*arguments, run_options)`. Runs of one `variant` keep the same outputs."""
    if (memory := model.memory) is None:
        if run_options is None or not model.in_place_of_a_gpu:
            return function(*arguments, run_options)
        with shrinking_our_gpu(model, run_options, config_entries(run_options)) as options:
            return function(*arguments, options)
    for step in model.before_run:
        step(by_name)
    shapes = list(by_name.values())
    if model.programs and isinstance(run_options, onnxruntime.RunOptions):
        function = functools.partial(_terminable, model.programs.patience, run_options, function)
    if run_options is None or not (entries := config_entries(run_options)):
        result = memory.run(
            function, (*arguments, run_options), variant, shapes, exclusive, True, evicts
        )
    else:
        waits = entries.get(NO_SYNCHRONISE, "0") == "0"
        with shrinking_our_gpu(model, run_options, entries) as options:
            result = memory.run(
                function, (*arguments, options), variant, shapes, exclusive, waits, evicts
            )
    model.last_shapes = by_name
    return result


def _terminable(
    patience: Patience, run_options: Any, function: Callable[..., Any], *arguments: Any
) -> Any:
    """ONNX Runtime looks at `terminate` only between nodes, and a compile lies within one."""
    with patience.until(lambda: run_options.terminate) as way_out:
        try:
            return function(*arguments)
        except Exception:
            if not way_out.taken:
                raise
    raise private.Fail(TERMINATED)


def shape_of(value: Any) -> Shape:
    if isinstance(value, ndarray):
        return tuple(value.shape)
    if isinstance(value, list | tuple):
        return (len(value), *shape_of(value[0])) if value else (0,)
    native = private.native_value(value)
    if isinstance(native, private.NativeValue):
        return tuple(native.shape()) if native.has_value() and native.is_tensor() else ()
    return ()
