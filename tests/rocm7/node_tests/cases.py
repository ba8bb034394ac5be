"""The node tests that the `onnx` package generates, and the rule that judges an answer."""

import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

ROUNDING_STEPS = 4


@dataclass(frozen=True)
class Case:
    name: str
    model: bytes
    feed: dict
    expected: list
    rtol: float
    atol: float


def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The generators overflow and divide by zero on purpose.
        tests = load_model_tests(kind="node")
    # Bernoulli's expected outputs are one random draw, which a session matches only by luck.
    cases = (_case(test) for test in tests if "bernoulli" not in test.name)
    return sorted(cases, key=lambda case: case.name)


def _case(test):
    inputs, outputs = ([_plain(value) for value in values] for values in test.data_sets[0])
    feed = dict(zip((value.name for value in test.model.graph.input), inputs, strict=False))
    name = test.name.removeprefix("test_")
    return Case(name, test.model.SerializeToString(), feed, outputs, test.rtol, test.atol)


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic | int | float) else value


def difference(found, expected, rtol, atol):
    """How an answer differs from the expected one, or None. Lists hold outputs, or a sequence."""
    if isinstance(expected, list) and isinstance(found, list):
        if len(found) != len(expected):
            return f"shape: {len(found)} tensors for {len(expected)}"
        each = (difference(*pair, rtol, atol) for pair in zip(found, expected, strict=True))
        return next(filter(None, each), None)
    if not (isinstance(expected, np.ndarray) and isinstance(found, np.ndarray)):
        return None if found is expected else f"type: {type(found)} for {type(expected)}"
    if found.shape != expected.shape:
        return f"shape: {found.shape} for {expected.shape}"
    if found.dtype != expected.dtype and expected.dtype.kind not in "OU":
        return f"type: {found.dtype} for {expected.dtype}"
    if np.issubdtype(expected.dtype, np.floating):
        # ONNX's usual 1e-3 is one step of a float16, which another order of rounding exceeds.
        rtol = max(rtol, ROUNDING_STEPS * float(np.finfo(expected.dtype).eps))
        same = np.isclose(found.astype(float), expected.astype(float), rtol, atol, equal_nan=True)
    else:
        same = np.asarray(found == expected)
    if same.all():
        return None
    first = np.argmin(same)
    share = f"{same.size - same.sum()} of {same.size}"
    return f"values: {share} differ, first {found.flat[first]} for {expected.flat[first]}"
