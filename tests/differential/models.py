"""The models that programs load, and their inputs.

The simulator runs no kernel but GEMMs, convolutions and copies, so the models use nothing else.
All numbers are small integers, which makes every answer exact on the GPU and the CPU alike.
"""

import functools
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.differential.search import EDITION
from tests.models import model
from tests.simulator.build import distribution
from tests.support import AMD, MIGRAPHX

LOOP_TURNS = 3
FACTOR = 1 + int(os.environ.get(EDITION, 0))  # of every weight
# Each kind of model, and the places by which it rolls its input's last axis.
SHIFTS = {"matmul": 3, "conv": 0, "conv_transpose": 0, "loop": LOOP_TURNS, "external": 5}
KINDS = tuple(SHIFTS)
WIDTH, CHANNELS, COLUMNS = 16, 4, 64
MOST_BATCH, HEIGHTS, VARIANTS = 64, (1, 16, 96, 128), 8


class Input(NamedTuple):
    """`batch` images of `height` lines. Two variants of one shape hold different numbers."""

    batch: int
    height: int
    variant: int = 0

    @property
    def count(self):
        return self.batch * CHANNELS * self.height * COLUMNS

    @property
    def nbytes(self):
        return 4 * self.count

    def array(self, kind):
        numbers = _numbers()[self.variant : self.variant + self.count]
        if kind.startswith("conv"):
            return numbers.reshape(self.batch, CHANNELS, self.height, COLUMNS)
        return numbers.reshape(-1, WIDTH)


def source(kind, folder):
    """What InferenceSession takes: bytes, or the path of a model with external weights."""
    if kind == "external":
        path = Path(folder, "external.onnx")
        return path if path.exists() else save_with_external_weights(shifting(5), path)
    return {
        "matmul": lambda: shifting(1, 2),
        "conv": lambda: convolution("Conv"),
        "conv_transpose": lambda: convolution("ConvTranspose"),
        "loop": loop,
    }[kind]()


def shift_matrix(name, shift, width=WIDTH):
    matrix = np.roll(np.eye(width, dtype=np.float32), shift, 1)
    return numpy_helper.from_array(FACTOR * matrix, name)


def shifting(*shifts, width=WIDTH):
    """One MatMul for each shift, which rolls every row by that many places."""
    names = ["x", *(f"t{layer}" for layer in range(1, len(shifts))), "y"]
    weights = [shift_matrix(f"w{layer}", shift, width) for layer, shift in enumerate(shifts)]
    nodes = [
        helper.make_node("MatMul", [names[layer], weight.name], [names[layer + 1]])
        for layer, weight in enumerate(weights)
    ]
    return model(nodes, ["rows", width], weights)


def convolution(operator):
    """A 1x1 Conv or ConvTranspose that returns its input."""
    identity = np.eye(CHANNELS, dtype=np.float32).reshape(CHANNELS, CHANNELS, 1, 1)
    node = helper.make_node(operator, ["x", "w"], ["y"])
    shape = ["batch", CHANNELS, "height", COLUMNS]
    return model([node], shape, [numpy_helper.from_array(FACTOR * identity, "w")])


def loop():
    """Rolls every row by one place in each turn of a Loop."""
    value = helper.make_tensor_value_info
    before, after = (value(name, TensorProto.FLOAT, ["rows", WIDTH]) for name in ("in", "out"))
    go, go_on = (value(name, TensorProto.BOOL, []) for name in ("go", "go_on"))
    nodes = [
        helper.make_node("Identity", ["go"], ["go_on"]),
        helper.make_node("MatMul", ["in", "w"], ["out"]),
    ]
    inputs = [value("turn", TensorProto.INT64, []), go, before]
    body = helper.make_graph(nodes, "body", inputs, [go_on, after], [shift_matrix("w", 1)])
    constants = [
        numpy_helper.from_array(np.array(LOOP_TURNS, np.int64), "turns"),
        numpy_helper.from_array(np.array(True), "always"),
    ]
    nodes = [helper.make_node("Loop", ["turns", "always", "x"], ["y"], body=body)]
    if AMD == MIGRAPHX:
        # That provider fuses the body, and then cannot compile a Loop around it. After operators
        # that it lacks, it leaves the Loop to the CPU and still takes the body.
        nodes[0].input[2] = "start"
        nodes[:0] = [
            helper.make_node("SequenceConstruct", ["x"], ["sequence"]),
            helper.make_node("ConcatFromSequence", ["sequence"], ["start"], axis=0),
        ]
    if distribution() == "plugin":  # it takes no loop's body, so it gets a node of its own
        constants.append(shift_matrix("same", 0))
        nodes[0].input[0] = "copy"
        nodes.insert(0, helper.make_node("MatMul", ["x", "same"], ["copy"]))
    return model(nodes, ["rows", WIDTH], constants)


def save_with_external_weights(serialized, path):
    """Writes the weights beside the model, in a file whose name ends in `.data`."""
    external = {"location": f"{path.name}.data", "size_threshold": 0}
    onnx.save(onnx.load_from_string(serialized), path, save_as_external_data=True, **external)
    for file in (path, path.with_name(external["location"])):
        os.utime(file, (0, 0))  # as a reproducible build leaves them
    return path


@functools.cache
def _numbers():
    count = Input(MOST_BATCH, max(HEIGHTS)).count + VARIANTS
    return np.random.default_rng(0).integers(1, 100, count).astype(np.float32)
