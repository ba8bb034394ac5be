"""Small networks of many kinds, whose sizes, layers and weights are drawn from a seed."""

import json

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from benchmarks.workloads.networks import Graph
from tests.models import downloaded

INT64, VOCABULARY = TensorProto.INT64, 200


class RandomGraph(Graph):
    def __init__(self, generator):
        super().__init__()
        self.generator = generator

    def pick(self, *choices):
        return choices[self.generator.integers(len(choices))]

    def number(self, value):
        return self.constant(np.float32(value))

    def weight(self, *shape):
        """Scaled as in He's initialisation, so that values keep their size from layer to layer."""
        fan_in = {1: 100, 2: shape[0]}.get(len(shape), np.prod(shape[1:]))
        return self.constant(self.generator.normal(0, (2 / fan_in) ** 0.5, shape).astype("f"))

    def activation(self, x):
        return getattr(self, self.pick("Relu", "Relu", "Tanh", "HardSwish", "Elu", "Softplus"))(x)

    def normalised(self, x, width):
        return self.LayerNormalization(x, self.constant(np.ones(width, "f")), self.weight(width))

    def model(self, *names):
        outputs = [ValueInfoProto(name=name) for name in names]
        graph = helper.make_graph(self.nodes, "network", self.inputs, outputs, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def _dense_layers(g, x, before):
    for _ in range(g.pick(2, 4, 8)):
        width = g.pick(16, 48, 96)
        x, before = g.activation(g.linear(x, before, width)), width
        x = g.pick(x, g.normalised(x, width))
    return x, before


def _residual_layers(g):
    width = g.pick(8, 16)
    x = g.activation(g.convolution(g.input("image", ["n", 3, 24, 24]), 3, width, 3, 2))
    for _ in range(g.pick(1, 2, 4)):
        y = g.convolution(g.activation(g.convolution(x, width, width, 3)), width, width, 1)
        x = g.activation(g.Add(x, y))
    return x, width


def _attention_layers(g, mask):
    width = g.pick(32, 64)
    split, joined = g.constant([0, 0, 4, width // 4]), g.constant([0, 0, width])
    table = g.constant(g.generator.normal(size=(VOCABULARY, width)).astype("f"))
    x = g.Add(g.Gather(table, g.input("ids", ["n", 16], INT64)), g.weight(16, width))
    for _ in range(g.pick(1, 2, 4)):
        q, k, v = (
            g.Transpose(g.Reshape(g.linear(x, width, width), split), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = g.Add(g.Mul(g.MatMul(q, k), g.number((4 / width) ** 0.5)), mask)
        y = g.Reshape(g.Transpose(g.MatMul(g.Softmax(scores), v), perm=[0, 2, 1, 3]), joined)
        x = g.normalised(g.Add(x, g.linear(y, width, width)), width)
        y = g.linear(g.activation(g.linear(x, width, 2 * width)), 2 * width, width)
        x = g.normalised(g.Add(x, y), width)
    return x, width


def regressor(g):
    x, width = _dense_layers(g, g.input("features", ["n", 20]), 20)
    return g.model(g.linear(x, width, g.pick(1, 4)))


def recommender(g):
    rows = g.Gather(g.weight(VOCABULARY, 8), g.input("ids", ["n", 16], INT64))
    x = g.Concat(g.Flatten(rows), g.input("features", ["n", 20]), axis=1)
    x, width = _dense_layers(g, x, 148)
    return g.model(g.Sigmoid(g.linear(x, width, 1)))


def classifier(g):
    x, width = _residual_layers(g)
    scores = g.Softmax(g.linear(g.Flatten(g.GlobalAveragePool(x)), width, 10))
    return g.model(scores, g.ArgMax(scores, axis=1))


def segmenter(g):
    x, width = _residual_layers(g)
    x = g.Resize(x, "", g.constant(np.float32([1, 1, 2, 2])), mode="linear")
    x = g.InstanceNormalization(x, g.constant(np.ones(width, "f")), g.weight(width))
    return g.model(g.Sigmoid(g.convolution(x, width, 2, 3)))


def detector(g):
    """Its only output lies behind NonMaxSuppression."""
    x, width = _residual_layers(g)
    x = g.Reshape(g.Sigmoid(g.convolution(x, width, 5, 1)), g.constant([0, 5, -1]))
    boxes = g.Transpose(g.Gather(x, g.constant([0, 1, 2, 3]), axis=1), perm=[0, 2, 1])
    limits = g.constant([30]), g.number(0.5), g.number(0.3)
    scores = g.Gather(x, g.constant([4]), axis=1)
    kept = g.NonMaxSuppression(boxes, scores, *limits, center_point_box=1)
    return g.model(g.GatherND(boxes, g.Gather(kept, g.constant([0, 2]), axis=1)))


def encoder(g):
    mask = g.Cast(g.input("mask", ["n", 16], INT64), to=TensorProto.FLOAT)
    mask = g.Mul(g.Sub(g.number(1), mask), g.number(g.pick(-1e4, -1e9)))
    x, _ = _attention_layers(g, g.Unsqueeze(mask, g.constant([1, 2])))
    return g.model(x, g.LpNormalization(g.ReduceMean(x, axes=[1], keepdims=0)))


def decoder(g):
    x, width = _attention_layers(g, g.constant(np.triu(np.full((16, 16), -1e9, "f"), 1)))
    return g.model(g.linear(x, width, VOCABULARY))


def tagger(g):
    width, (kind, gates) = g.pick(16, 32), g.pick(("LSTM", 4), ("GRU", 3))
    x = g.Transpose(g.input("frames", ["n", 40, 12]), perm=[1, 0, 2])
    weights = (g.generator.normal(0, 0.3, (1, gates * width, n)).astype("f") for n in (12, width))
    x = getattr(g, kind)(x, *map(g.constant, weights), hidden_size=width)
    return g.model(g.LogSoftmax(g.linear(x, width, 9)))


def listener(g):
    """The logarithm of a filter bank's power magnifies rounding wherever the sound is quiet."""
    bands = g.Conv(g.input("sound", ["n", 1, 1024]), g.weight(24, 1, 64), strides=[32])
    x = g.Log(g.Add(g.Mul(bands, bands), g.number(g.pick(1e-2, 1e-4))))
    x, width = _dense_layers(g, g.Transpose(x, perm=[0, 2, 1]), 24)
    return g.model(g.linear(x, width, 30))


def quantised(g):
    x, before = g.input("features", ["n", 20]), 20
    for _ in range(g.pick(2, 4, 8)):
        step = g.number(g.pick(0.02, 0.1)), g.constant(np.int8(0))
        x = g.DequantizeLinear(g.QuantizeLinear(x, *step), *step)
        x, before = g.normalised(g.activation(g.linear(x, before, 48)), 48), 48
    return g.model(x)


FAMILIES = (regressor, recommender, classifier, segmenter, detector)
FAMILIES += (encoder, decoder, tagger, listener, quantised)


def resnet18(g):
    """With its trained weights, which are timm's, and for images of 64 by 64."""
    with open(downloaded("timm/resnet18.a1_in1k", "model.safetensors"), "rb") as file:
        index, data = json.loads(file.read(int.from_bytes(file.read(8), "little"))), file.read()

    def trained(name):
        start, end = index[name]["data_offsets"]
        return g.constant(np.frombuffer(data[start:end], "f").reshape(index[name]["shape"]))

    def layer(x, convolution, norm, stride):
        pads = [index[f"{convolution}.weight"]["shape"][-1] // 2] * 4
        x = g.Conv(x, trained(f"{convolution}.weight"), strides=[stride] * 2, pads=pads)
        parts = ("weight", "bias", "running_mean", "running_var")
        return g.BatchNormalization(x, *(trained(f"{norm}.{part}") for part in parts))

    x = g.Relu(layer(g.input("image", ["n", 3, 64, 64]), "conv1", "bn1", 2))
    x = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for at in (f"layer{stage}.{block}" for stage in range(1, 5) for block in range(2)):
        stride = 2 if f"{at}.downsample.0.weight" in index else 1
        y = g.Relu(layer(x, f"{at}.conv1", f"{at}.bn1", stride))
        x = layer(x, f"{at}.downsample.0", f"{at}.downsample.1", 2) if stride == 2 else x
        x = g.Relu(g.Add(x, layer(y, f"{at}.conv2", f"{at}.bn2", 1)))
    x = g.Flatten(g.GlobalAveragePool(x))
    return g.model(g.Gemm(x, trained("fc.weight"), trained("fc.bias"), transB=1))


def draw_feed(model, generator, *, plain=False):
    """Unless it is `plain`, it may also be a warm-up's constant, or nearly constant, or sparse."""
    batch, kind = generator.choice([1, 2, 4]), generator.integers(3 if plain else 7)
    feed = {}
    for value in model.graph.input:
        shape = [size.dim_value or batch for size in value.type.tensor_type.shape.dim]
        normal = generator.normal(size=shape)
        if value.name == "mask":
            feed["mask"] = (np.arange(16) < generator.integers(4, 17, (batch, 1))).astype(np.int64)
        elif value.name == "ids":
            feed["ids"] = generator.integers(1 if kind == 3 else VOCABULARY, size=shape)
        else:
            smooth = normal.cumsum(-1) / shape[-1] ** 0.5
            odd = 0 * normal, 1 + 1e-4 * normal, normal * (normal > 1.5), 8 * normal
            feed[value.name] = (normal, generator.random(shape), smooth, *odd)[kind].astype("f")
    return feed
