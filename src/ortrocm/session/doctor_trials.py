"""The sessions that the doctor tries, each in a process of its own."""

import dataclasses
from typing import Any

from ortrocm.errors import ProviderError
from ortrocm.providers import tiny_models
from ortrocm.session import session_class


def run_small_models() -> list[Any]:
    """Relu runs one of the wheel's own kernels, and MatMul one of ROCm's."""
    session_type = session_class(required=True)
    import numpy
    import onnxruntime

    with session_type(tiny_models.relu(), require_gpu=True) as session:
        session.run(None, {"x": numpy.ones(2, numpy.float32)})
    projection = numpy.array([[3, -6], [1, -2]], numpy.float32)  # its own square
    with session_type(tiny_models.square(), require_gpu=True) as session:
        (answer,) = session.run(None, {"x": projection})
    if not numpy.allclose(answer, projection):
        raise ProviderError(f"The GPU computed {answer.tolist()}, not {projection.tolist()}.")
    device = session.plan.device
    return [onnxruntime.__version__, session.plan.provider, device and dataclasses.asdict(device)]


def log_placement(model: str) -> None:
    session_type = session_class(required=True)
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 0
    session_type(model, options, require_gpu=True).close()
