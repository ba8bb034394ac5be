"""Small models, and ways to run them padded on the CPU provider."""

import itertools

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from ortrocm.shapes import chunks

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64
WIDTH = 4  # Batches and lengths are about as large, so that a mix-up of axes still runs.
LOWEST = float(np.finfo(np.float32).min)


class Net:
    """A graph on x[B, S, WIDTH] and mask[B, S]. `net.Add("x", 1.0)` returns its output's name."""

    def __init__(self, opset=17):
        self.inputs = {"x": (FLOAT, ["B", "S", WIDTH]), "mask": (INT64, ["B", "S"])}
        self.opset, self.nodes, self.weights = opset, [], []
        self._names = map("t{}".format, itertools.count())
        self._random = np.random.default_rng(0)

    def __getattr__(self, operator):
        def add(*inputs, outputs=1, **attributes):
            names = [next(self._names) for _ in range(outputs)]
            operands = [one if isinstance(one, str) else self.constant(one) for one in inputs]
            self.nodes.append(helper.make_node(operator, operands, names, **attributes))
            return names[0] if outputs == 1 else names

        return add

    def constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.weights.append(numpy_helper.from_array(array, next(self._names)))
        return self.weights[-1].name

    def noise(self, *shape):
        return self.constant(self._random.normal(size=shape) / 2)

    def model(self, *outputs, **keywords):
        """It has only the nodes that the outputs need."""
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        graph = helper.make_graph(
            nodes[::-1],
            "net",
            [helper.make_tensor_value_info(name, *kind) for name, kind in self.inputs.items()],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [weight for weight in self.weights if weight.name in needed],
        )
        versions = {**{node.domain: 1 for node in nodes}, "": self.opset}
        opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=9, **keywords)
        return model.SerializeToString()

    def floats(self, x):
        return self.Cast(x, to=FLOAT)

    def length(self, x="x", axis=1):
        return self.Gather(self.Shape(x), axis)

    def positions(self, x="x", axis=1):
        return self.Range(0, self.length(x, axis), 1)

    def placed(self, positions=None):
        """x with a different number added to each token, so that no two are alike."""
        return self.Add(
            "x", self.Sin(self.Unsqueeze(self.floats(positions or self.positions()), [1]))
        )

    def live(self):
        return self.Unsqueeze(self.floats("mask"), [2])

    def key_bias(self, low=-1e9):
        return self.Unsqueeze(self.Mul(self.Sub(1.0, self.floats("mask")), low), [1])

    def causal_bias(self, low=-1e9):
        at = self.positions()
        return self.Where(self.Less(self.Unsqueeze(at, [1]), self.Unsqueeze(at, [0])), low, 0.0)

    def project(self, x):
        return self.MatMul(x, self.noise(WIDTH, WIDTH))

    def scores(self, x, memory=None):
        keys = self.Transpose(self.project(memory or x), perm=[0, 2, 1])
        return self.Div(self.MatMul(self.project(x), keys), 2.0)

    def attention(self, x="x", bias=None, memory=None):
        weights = self.Softmax(self.Add(self.scores(x, memory), bias or self.key_bias()))
        return self.MatMul(weights, self.project(memory or x))

    def normed(self, x, epsilon=1e-12):
        """A root-mean-square norm, written out as exporters do."""
        mean = self.ReduceMean(self.Pow(x, 2.0), axes=[-1])
        return self.Div(x, self.Sqrt(self.Add(mean, epsilon)))

    def mean_of_live(self, x):
        total = self.ReduceSum(self.Mul(x, self.live()), [1])
        return self.Div(total, self.Clip(self.ReduceSum(self.live(), [1]), 1e-9))


def built(function, opset=17):
    net = Net(opset)
    outputs = function(net)
    return net.model(*([outputs] if isinstance(outputs, str) else outputs))


def random_feed(random, batch, length):
    mask = random.integers(0, 2, (batch, length))
    mask[:, 0] = 1
    return {"x": random.normal(size=(batch, length, WIDTH)).astype(np.float32), "mask": mask}


def on_cpu(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def run_padded(session, proof, feed, program):
    """`program` has the sizes of the axes that are to be padded or split."""
    sizes = chunks.open_sizes(proof, {name: value.shape for name, value in feed.items()})
    program, names = {**sizes, **program}, [output.name for output in session.get_outputs()]
    parts = [
        chunk.cut(session.run(names, chunk.padded()))
        for chunk in chunks.chunks(proof, feed, sizes, program, names)
    ]
    return chunks.joined(proof, sizes, program, names, parts)


def agree(wanted, got):
    def alike(a, b):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        scale = np.abs(a[np.isfinite(a)].astype(float)).max(initial=1)
        return np.allclose(a, b, rtol=0, atol=1e-4 * scale, equal_nan=True)

    return len(wanted) == len(got) and all(map(alike, wanted, got))
