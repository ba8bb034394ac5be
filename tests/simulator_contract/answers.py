"""Models with random weights, whose answers are held against ONNX Runtime's CPU provider."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from tests.models import model
from tests.support import AMD, CPU

WINDOW = {"group": 2, "pads": [1, 0, 1, 0], "strides": [2, 1], "dilations": [1, 2]}


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def network(*steps, rank):
    """Each step is an operator, the shapes of its weights, and its attributes."""
    names = ["x", *(f"t{n}" for n in range(1, len(steps))), "y"]
    nodes, weights = [], []
    for n, (operator, shapes, attributes) in enumerate(steps):
        own = [numpy_helper.from_array(noise(*s), f"w{n}_{i}") for i, s in enumerate(shapes)]
        inputs = [names[n], *(weight.name for weight in own)]
        nodes.append(helper.make_node(operator, inputs, [names[n + 1]], **attributes))
        weights += own
    return model(nodes, [f"axis{n}" for n in range(rank)], weights)


def stock(source, **options):
    session = onnxruntime.InferenceSession(source, providers=[(AMD, options)])
    session.disable_fallback()
    assert session.get_providers()[0] == AMD
    return session


def assert_answers_as_the_cpu(source, *shapes):
    on_gpu, on_cpu = stock(source), onnxruntime.InferenceSession(source, providers=[CPU])
    for shape in shapes:
        found, expected = (s.run(None, {"x": noise(*shape)})[0] for s in (on_gpu, on_cpu))
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4, strict=True)
