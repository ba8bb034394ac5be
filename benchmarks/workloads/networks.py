"""Networks with the layers and sizes of well-known ones. Their weights are zeros."""

import functools
import itertools

import numpy as np
from onnx import TensorProto, helper, numpy_helper

LAYERS, HEADS, HEAD_WIDTH, VOCABULARY = 6, 12, 64, 8192
CACHES = [f"{kind}{layer}" for layer in range(LAYERS) for kind in ("key", "value")]


class Graph:
    """`graph.Relu(x)` adds a node, and returns the name of its output."""

    def __init__(self):
        self.nodes, self.weights, self.inputs = [], [], []
        self.names = map("t{}".format, itertools.count())

    def __getattr__(self, operator):
        def add(*inputs, name=None, **attributes):
            name = name or next(self.names)
            self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
            return name

        return add

    def input(self, name, shape, kind=TensorProto.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, values):
        self.weights.append(numpy_helper.from_array(np.asarray(values), next(self.names)))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.constant(np.zeros(shape, np.float32))

    def convolution(self, x, before, after, kernel, stride=1):
        weights = self.weight(after, before, kernel, kernel), self.weight(after)
        return self.Conv(x, *weights, strides=[stride] * 2, pads=[kernel // 2] * 4)

    def linear(self, x, before, after):
        return self.Add(self.MatMul(x, self.weight(before, after)), self.weight(after))

    def model(self, *names):
        outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        graph = helper.make_graph(self.nodes, "network", self.inputs, outputs, self.weights)
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


@functools.cache
def resnet50():
    g = Graph()
    x = g.Relu(g.convolution(g.input("x", ["batch", 3, "height", "width"]), 3, 64, 7, 2))
    x, channels = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = g.Relu(g.convolution(x, channels, width, 1))
            y = g.convolution(
                g.Relu(g.convolution(y, width, width, 3, stride)), width, 4 * width, 1
            )
            shortcut = x if block else g.convolution(x, channels, 4 * width, 1, stride)
            x, channels = g.Relu(g.Add(y, shortcut)), 4 * width
    return g.model(g.linear(g.Flatten(g.GlobalAveragePool(x)), channels, 1000))


@functools.cache
def unet():
    """Four levels, from 32 to 512 channels. An image's sides must be multiples of 16."""
    g = Graph()

    def twice(x, before, after):
        return g.Relu(g.convolution(g.Relu(g.convolution(x, before, after, 3)), after, after, 3))

    x, skips = twice(g.input("x", ["batch", 3, "height", "width"]), 3, 32), {}
    for width in (32, 64, 128, 256):
        skips[width] = x
        x = twice(g.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), width, 2 * width)
    for width, skip in reversed(skips.items()):
        x = g.ConvTranspose(x, g.weight(2 * width, width, 2, 2), strides=[2, 2])
        x = twice(g.Concat(skip, x, axis=1), 2 * width, width)
    return g.model(g.convolution(x, 32, 2, 1))


@functools.cache
def decoder():
    """DistilGPT2's six layers. It returns the logits, then each of CACHES with the new tokens."""
    g, width = Graph(), HEADS * HEAD_WIDTH
    split, joined = g.constant([0, 0, HEADS, HEAD_WIDTH]), g.constant([0, 0, width])

    def normalised(x):
        return g.LayerNormalization(x, g.weight(width), g.weight(width))

    def heads(x):
        return g.Transpose(g.Reshape(g.linear(x, width, width), split), perm=[0, 2, 1, 3])

    def cached(x, name):
        past = g.input(f"past_{name}", ["batch", HEADS, "past", HEAD_WIDTH])
        return g.Concat(past, heads(x), axis=2, name=name)

    x = g.Gather(g.weight(VOCABULARY, width), g.input("ids", ["batch", "new"], TensorProto.INT64))
    for layer in range(LAYERS):
        y = normalised(x)
        keys, values = cached(y, f"key{layer}"), cached(y, f"value{layer}")
        scores = g.Softmax(g.MatMul(heads(y), g.Transpose(keys, perm=[0, 1, 3, 2])))
        y = g.Reshape(g.Transpose(g.MatMul(scores, values), perm=[0, 2, 1, 3]), joined)
        x = g.Add(x, g.linear(y, width, width))
        y = g.Relu(g.linear(normalised(x), width, 4 * width))
        x = g.Add(x, g.linear(y, 4 * width, width))
    return g.model(g.MatMul(normalised(x), g.weight(width, VOCABULARY)), *CACHES)


@functools.cache
def expander():
    """It repeats one row as often as the value of `shape` says, then works on the rows."""
    g = Graph()
    x = g.Expand(g.input("x", [1, 256]), g.input("shape", [2], TensorProto.INT64))
    return g.model(g.linear(g.Relu(g.linear(x, 256, 512)), 512, 16))


def stack(widths):
    """Linear layers between these widths."""
    g = Graph()
    x = g.input("x", ["batch", widths[0]])
    for before, after in itertools.pairwise(widths):
        x = g.linear(x, before, after)
    return g.model(x)
