"""The model and inputs that `ortrocm bench` runs."""

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ortrocm.errors import OrtRocmError
from ortrocm.sizes import format_size

_WIDTH = 256
_BATCH = 32
_DTYPES = {"float": "float32", "double": "float64"}


def _weights() -> Any:
    # Small whole numbers multiply exactly, in any order and on any provider.
    return np.random.default_rng(0).integers(-2, 3, (_WIDTH, _WIDTH)).astype(np.float32)


def built_in_model() -> bytes:
    try:
        from onnx import TensorProto, helper, numpy_helper
    except ImportError:
        raise OrtRocmError(
            "The built-in model needs `pip install onnx`; or name a MODEL."
        ) from None

    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["batch", _WIDTH]) for n in "xy")
    node = helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "bench", [x], [y], [numpy_helper.from_array(_weights(), "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return bytes(model.SerializeToString())


def built_in_feed(shapes: dict[str, list[int]], inputs: Sequence[Any]) -> dict[str, Any]:
    shape = make_feed({"x": [_BATCH, _WIDTH], **shapes}, inputs)["x"].shape
    return {"x": np.random.default_rng(1).integers(-2, 3, shape, np.int8).astype(np.float32)}


def check_built_in(feed: dict[str, Any], outputs: Sequence[Any]) -> None:
    difference = np.abs(outputs[0] - feed["x"] @ _weights()).max()
    if not difference < 1e-2:
        raise OrtRocmError(
            f"The built-in model's answer is up to {difference:g} away from numpy's. The provider "
            "computes wrongly on this GPU; check that the wheel has kernels for its architecture."
        )


def make_feed(shapes: dict[str, list[int]], inputs: Sequence[Any]) -> dict[str, Any]:
    """A named dimension that one --shape gives holds for all inputs. Other open ones are 1."""
    by_name = {argument.name: argument for argument in inputs}
    dimensions: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in by_name:
            raise ValueError(f"--shape names {name!r}, but the inputs are {', '.join(by_name)}.")
        declared = by_name[name].shape or [None] * len(shape)
        pairs = list(zip(declared, shape, strict=False))
        if len(declared) != len(shape) or any(isinstance(d, int) and d != n for d, n in pairs):
            raise ValueError(f"--shape gives {name} {shape}, but the model wants {declared}.")
        dimensions.update((d, size) for d, size in pairs if isinstance(d, str))

    def shape_of(argument: Any) -> list[int]:
        open_ended = [d if isinstance(d, int) else dimensions.get(d, 1) for d in argument.shape]
        return shapes.get(argument.name, open_ended)

    return {argument.name: _values(argument, shape_of(argument)) for argument in inputs}


def _values(argument: Any, shape: list[int]) -> Any:
    element = argument.type.removeprefix("tensor(").removesuffix(")")
    if not element.startswith(("float", "double", "int", "uint", "bool")) or "8e" in element:
        raise ValueError(f"Cannot make up a {argument.type} for the input {argument.name!r}.")
    dtype = np.dtype(_DTYPES.get(element, element))
    # Linux would grant the memory, and kill the process as it is filled.
    size = math.prod(shape) * dtype.itemsize
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > ram // 2:
        raise ValueError(
            f"The input {argument.name!r} would take {format_size(size)} at {shape}, and this "
            f"machine has {format_size(ram)} for it and its copies. Give a smaller --shape."
        )
    if dtype.kind == "f":
        return np.asarray(np.random.default_rng(0).random(shape, np.float32), dtype)
    return np.ones(shape, dtype)  # whole numbers are mostly indices and masks, for which 1 is valid
