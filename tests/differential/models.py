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
# These are loaded from a path. All but "file" have external weights.
FILE_KINDS = ("file", "external", "two_inputs")
# These have a second output, of random numbers.
RANDOM_KINDS = ("seeded", "unseeded")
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

    def feed(self, kind):
        """The order of its keys depends on the variant."""
        items = [("x", self.array(kind))]
        if kind == "two_inputs":
            items.insert(self.variant % 2, ("matrix", np.eye(WIDTH, dtype=np.float32)))
        return dict(items)


def source(kind, folder):
    """What InferenceSession takes: bytes, or the path of a model with external weights."""
    if kind == "external":
        path = Path(folder, "external.onnx")
        return path if path.exists() else save_with_external_weights(serialized(kind), path)
    return serialized(kind)


def serialized(kind):
    return {
        "matmul": lambda: shifting(1, 2),
        "conv": lambda: convolution("Conv"),
        "conv_transpose": lambda: convolution("ConvTranspose"),
        "loop": loop,
        "external": lambda: shifting(5),
        "file": lambda: shifting(6),
        "two_inputs": two_inputs,
        "seeded": lambda: with_random_numbers(seed=7.0),
        "unseeded": with_random_numbers,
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


def two_inputs():
    """Rolls every row by seven places, and multiplies the result by a second input."""
    matrix = helper.make_tensor_value_info("matrix", TensorProto.FLOAT, [WIDTH, WIDTH])
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["t"]),
        helper.make_node("MatMul", ["t", "matrix"], ["y"]),
    ]
    return model(nodes, ["rows", WIDTH], [shift_matrix("w", 7)], [matrix])


def with_random_numbers(**seed):
    """Rolls every row by four places on the GPU, and draws two numbers on the CPU.

    The input's width is left open, so that a wrong one fails in the provider, midway through a run.
    """
    result = onnx.load_from_string(shifting(4))
    graph = result.graph
    graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
    if AMD == MIGRAPHX:  # It takes no node that reads strings.
        graph.initializer.append(helper.make_tensor("like", TensorProto.STRING, [2], [b"", b""]))
    else:  # ONNX Runtime leaves a node on the CPU if it reads nothing but a shape.
        graph.node.append(helper.make_node("Shape", ["x"], ["like"]))
    draw = helper.make_node("RandomUniformLike", ["like"], ["drawn"], dtype=1, **seed)
    graph.node.append(draw)
    graph.output.append(helper.make_tensor_value_info("drawn", TensorProto.FLOAT, [2]))
    return result.SerializeToString()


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
