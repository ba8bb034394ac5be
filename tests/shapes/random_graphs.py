"""Tries the proof on random graphs: whatever it accepts must give the unpadded answer."""

import contextlib
import random
from collections import Counter

import numpy as np
from onnx import TensorProto

from ortrocm.shapes import chunks
from ortrocm.shapes.proof import prove
from tests.shapes.support import LOWEST, WIDTH, Net, agree, on_cpu, random_feed, run_padded

FAULTS = ("wrong", "fails only when padded", "hides an error", "has an unexpected shape")
UNARY = "Abs Cos Erf Exp Log Neg Reciprocal Relu Sigmoid Sin Softplus Sqrt Tanh Identity Dropout"
REDUCTIONS = "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSumSquare"
FUSED = {"domain": "com.microsoft"}


class Grower:
    """Each method that begins with `add_` adds some nodes, which may well be invalid."""

    def __init__(self, seed):
        self.net, self.draw = Net(), random.Random(seed)
        self.pick = lambda *choices: self.draw.choice(choices)
        sizes = self.draw.randint(1, 4), self.draw.randint(1, 4)
        self.sample = random_feed(np.random.default_rng(seed), *sizes)
        self.shapes = {"x": self.sample["x"].shape}

    def model(self):
        moves = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        moves += [self.add_attention] * 3  # Few other moves need a mask.
        for _ in range(self.draw.randint(2, 8)):
            x, y = self.pick(*list(self.shapes)[-2:]), self.pick(*self.shapes)
            self.rank = len(self.shapes[x])
            axis = self.draw.randrange(-self.rank, self.rank) if self.rank else 0
            with contextlib.suppress(Exception):
                name = self.pick(*moves)(self.net, x, y, axis)
                (output,) = on_cpu(self.net.model(name)).run(None, self.sample)
                if 0 < output.size < 5000:
                    self.shapes[name] = output.shape
        return self.net.model(list(self.shapes)[-1]) if len(self.shapes) > 1 else None

    def size(self, net, x):
        return net.Gather(net.Shape(x), [self.draw.randrange(len(self.shapes[x]))])

    def sizes(self, net, x, y):
        def one():
            size, other = self.size(net, self.pick(x, y)), self.size(net, x)
            operator = getattr(net, self.pick("Mul", "Mul", "Div", "Add", "Sub"))
            worked = operator(size, self.pick(2, other, 0))
            return self.pick(size, size, size, worked, [-1], [0], [1], [2], [4])

        return net.Concat(*(one() for _ in range(self.draw.randint(1, 4))), axis=0)

    def bias(self, net):
        low = self.pick(-1e9, -1e9, LOWEST, -np.inf, -1e4, -5.0, 1e9)
        keys, causal = net.key_bias(low), net.causal_bias(low)
        chosen = net.Unsqueeze(net.Where(net.Cast("mask", to=TensorProto.BOOL), 0.0, low), [1])
        turned = net.Transpose(keys, perm=[0, 2, 1]), net.Transpose(causal)
        return self.pick(keys, keys, causal, chosen, net.Add(keys, causal), *turned)

    def add_unary(self, net, x, y, axis):
        return getattr(net, self.pick(*UNARY.split()))(x)

    def add_binary(self, net, x, y, axis):
        operator = getattr(net, self.pick("Add", "Sub", "Mul", "Div", "Max", "MatMul", "MatMul"))
        table = net.noise(self.pick(2, 4), *[1] * self.draw.randrange(3))
        return operator(*self.draw.sample([x, self.pick(y, y, table)], 2))

    def add_choice(self, net, x, y, axis):
        compare = getattr(net, self.pick("Greater", "Less", "GreaterOrEqual"))
        condition = compare(self.pick(x, net.live()), self.pick(0.1, 0.5, 2.5))
        return net.Where(self.pick(condition, net.Not(condition)), x, self.pick(y, 0.0, -1e9))

    def add_transpose(self, net, x, y, axis):
        return net.Transpose(x, perm=self.draw.sample(range(self.rank), self.rank))

    def add_reshape(self, net, x, y, axis):
        fixed = self.pick([-1], [-1, 2], [-1, 4], [0, -1], [2, -1], [0, 0, 2, 2], [0, -1, 4])
        return net.Reshape(x, self.pick(self.sizes(net, x, y), net.Shape(y), fixed))

    def add_reshape_and_back(self, net, x, y, axis):
        flat = net.Flatten(x, axis=axis)
        inner = self.pick(net.Tanh(flat), net.Softmax(flat), net.CumSum(flat, self.pick(0, 1)))
        return net.Reshape(inner, net.Shape(self.pick(x, x, y)))

    def add_axis(self, net, x, y, axis):
        squeezed = net.Squeeze(x, *self.pick([], [[axis]]))
        return self.pick(net.Unsqueeze(x, [axis]), net.Flatten(x, axis=axis), squeezed)

    def add_expand(self, net, x, y, axis):
        sizes = self.pick(self.sizes(net, x, y), net.Shape(y))
        return self.pick(net.Expand(x, sizes), net.Add(x, net.ConstantOfShape(sizes)))

    def add_join_or_split(self, net, x, y, axis):
        widths = [self.pick(0, 0, 0, 1) for _ in range(2 * self.rank)]
        return self.pick(
            net.Concat(x, self.pick(x, y), axis=axis),
            self.pick(*net.Split(x, axis=axis, outputs=2)),
            net.Pad(x, widths, mode=self.pick("constant", "edge")),
        )

    def add_slice(self, net, x, y, axis):
        end = self.pick([1], [2], [4], [-1], [2**62], self.size(net, x), self.size(net, y))
        return net.Slice(x, [self.pick(0, 0, 0, 1, -1)], end, [axis], [self.pick(1, 1, 1, 2, -1)])

    def add_gather(self, net, x, y, axis):
        indices = self.pick(0, [0], [0, 0], 1, -1, "mask", net.positions(y, self.pick(0, 1)))
        return net.Gather(x, indices, axis=axis)

    def add_table(self, net, x, y, axis):
        table = net.noise(self.pick(4, 5, 9), WIDTH)
        indices = self.pick(net.positions(), net.CumSum("mask", 1), net.Sub(1, "mask"))
        indices = self.pick(indices, net.Mul(indices, self.pick(2, 9)))
        rows = self.pick(net.Gather(table, indices), net.Slice(table, [0], self.size(net, y), [0]))
        return net.Add(x, rows)

    def add_reduction(self, net, x, y, axis):
        keepdims, axes = self.pick(0, 1), self.pick([axis], [axis], [0, 1])
        return self.pick(
            getattr(net, self.pick(*REDUCTIONS.split()))(x, axes=axes, keepdims=keepdims),
            net.ReduceSum(self.pick(x, net.Mul(x, net.live())), axes, keepdims=keepdims),
        )

    def add_along(self, net, x, y, axis):
        return self.pick(
            net.Softmax(x, axis=axis),
            net.LogSoftmax(x, axis=axis),
            net.normed(x, self.pick(0.1, 0.1, 0.0, -0.1)),
            net.CumSum(x, axis, reverse=self.pick(0, 1), exclusive=self.pick(0, 1)),
            net.TopK(x, [self.pick(1, 2)], axis=axis, outputs=2)[0],
            net.floats(net.ArgMax(x, axis=axis)),
            net.LayerNormalization(x, np.ones(self.shapes[x][axis:]), axis=axis, epsilon=0.1),
        )

    def add_image_layer(self, net, x, y, axis):
        x = self.pick(x, net.Transpose(x, perm=[0, 2, 1]))
        window = {"strides": [self.pick(1, 2)], "pads": [self.pick(0, 1), self.pick(0, 1)]}
        ones, scales = np.ones(WIDTH), [self.pick(1.0, 1.0, 2.0), 1.0, self.pick(1.0, 2.0)]
        return self.pick(
            net.Conv(x, net.noise(2, WIDTH, 2), dilations=[self.pick(1, 2)], **window),
            net.ConvTranspose(x, net.noise(WIDTH, 2, 3), **window),
            net.AveragePool(x, kernel_shape=[2], ceil_mode=self.pick(0, 1), **window),
            net.GlobalAveragePool(x),
            net.BatchNormalization(x, ones, ones, ones, ones),
            net.InstanceNormalization(x, ones, ones, epsilon=0.1),
            net.MaxPool(x, kernel_shape=[2]),
            net.Resize(x, "", scales, mode=self.pick("nearest", "linear")),
        )

    def add_product(self, net, x, y, axis):
        a, b = net.Flatten(x, axis=self.pick(1, -1)), net.Flatten(y, axis=self.pick(1, -1))
        return self.pick(
            net.project(x),
            net.MatMul(x, net.noise(WIDTH)),
            net.MatMul(net.Transpose(net.Mul(x, net.live()), perm=[0, 2, 1]), y),
            net.Gemm(a, b, transA=self.pick(0, 1), transB=self.pick(0, 1)),
        )

    def add_quantisation(self, net, x, y, axis):
        return net.DequantizeLinear(*net.DynamicQuantizeLinear(x, outputs=3))

    def add_size_as_data(self, net, x, y, axis):
        at = net.Unsqueeze(net.floats(net.positions(y, self.pick(0, 1))), [self.pick(0, 1)])
        return self.pick(net.Add(x, at), net.Add(x, at), net.Mul(x, net.floats(self.size(net, y))))

    def add_masking(self, net, x, y, axis):
        return self.pick(net.Mul(x, net.live()), net.Div(x, net.live()), net.mean_of_live(x))

    def add_attention(self, net, x, y, axis):
        return net.attention(x, self.bias(net), self.pick(None, y))

    def add_masked_softmax(self, net, x, y, axis):
        scores = net.scores(x, y)
        scores = self.pick(scores, net.Tanh(scores), net.Mul(scores, 1e4))
        return net.Softmax(net.Add(scores, self.bias(net)), axis=self.pick(axis, -1))

    def add_fused(self, net, x, y, axis):
        parameters = net.noise(WIDTH, 3 * WIDTH), net.noise(3 * WIDTH)
        mask, low = net.Cast("mask", to=TensorProto.INT32), self.pick(-1e9, LOWEST, -5.0)
        return self.pick(
            net.Attention(x, *parameters, mask, num_heads=2, mask_filter_value=low, **FUSED),
            net.SkipLayerNormalization(x, y, np.ones(WIDTH), epsilon=0.1, **FUSED),
            net.BiasGelu(x, net.noise(WIDTH), **FUSED),
        )


def try_seed(seed):
    """Counts the outcomes for one graph. A case is a feed and a program that the proof allows."""
    tally = Counter()
    if not (model := Grower(seed).model()):
        return tally
    proof, session, draw = prove(model), on_cpu(model), np.random.default_rng(seed)
    tally.update({"graphs": 1, "axes refused": len(proof.refusals), "axes proved": len(proof.axes)})
    tally["axes proved with a mask"] = sum(bool(axis.mask) for axis in proof.axes.values())
    for _ in range(16 if proof.axes else 0):
        sizes = dict(zip("BS", draw.integers(1, 6, 2).tolist(), strict=True))
        feed = random_feed(draw, *sizes.values())
        if draw.random() < 0.2:
            _spoil(feed, draw)
        program = _program(proof, feed, sizes, draw)
        if program != sizes:
            tally["cases"] += 1
            tally["cases split"] += any(program[axis] < sizes[axis] for axis in sizes)
            tally[_outcome(session, proof, feed, program)] += 1
    return tally


def _spoil(feed, draw):
    """As callers do: left padding, an empty row, a mask that numbers its texts, or a bad float."""
    mask, x = feed["mask"], feed["x"]
    match draw.integers(4):
        case 0:
            mask[0, 0] = 0
        case 1:
            mask[-1] = 0
        case 2:
            mask[-1, -1] = draw.choice([-1, 2, 3])
        case 3:
            x.flat[draw.integers(x.size)] = draw.choice([np.nan, np.inf, -np.inf])


def _program(proof, feed, sizes, draw):
    program, may_split = dict(sizes), True
    for name, axis in proof.axes.items():
        if sizes[name] <= axis.limit and chunks.holds(proof, axis, feed):
            least = 1 if axis.splits and may_split else sizes[name]
            program[name] = int(min(draw.integers(least, 8), axis.limit))
            may_split &= not axis.splits
    return program


def _outcome(session, proof, feed, program):
    try:
        wanted = session.run(None, feed)
    except Exception:
        wanted = None
    try:
        got = run_padded(session, proof, feed, program)
    except chunks.PaddingLeaked:
        return "repeated for a NaN"
    except chunks.PaddingFailed:
        return "has an unexpected shape" if wanted and wanted[0].size else "is empty or invalid"
    except Exception:
        return "fails only when padded" if wanted else "is empty or invalid"
    if wanted is None:
        return "hides an error"
    return "right" if agree(wanted, got) else "wrong"
