"""The model and inputs that `ortrocm bench` runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ortrocm.errors import OrtRocmError
from ortrocm.model.feeds import make_feed

_WIDTH = 256
_BATCH = 32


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
