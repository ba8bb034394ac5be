"""Models that look safe to pad. Each one that is refused is shown to give a wrong answer."""

import math

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from ortrocm.shapes import chunks
from ortrocm.shapes.proof import Axis, Output, prove
from tests.shapes.support import (
    FLOAT,
    INT64,
    LOWEST,
    WIDTH,
    agree,
    built,
    on_cpu,
    random_feed,
    run_padded,
)
from tests.support import CPU


def centred_if_any(net, marked):
    return net.Sub("x", net.Mul(net.ReduceMax(net.floats(marked)), net.ReduceMean("x", axes=[0])))


def expert_with_a_capacity(net):
    """It takes marked rows until it has half of the batch."""
    marked = net.ReduceMax(net.floats(net.Greater("x", 6.0)), axes=[1, 2])
    fits = net.LessOrEqual(net.CumSum(marked, 0), net.Div(net.floats(net.length(axis=0)), 2.0))
    return net.Mul("x", net.floats(fits))


def switch_for_long_contexts(net):
    stretch = net.Where(net.Greater(net.length(), 6), 2, 1)
    return net.attention(net.placed(net.Mul(net.positions(), stretch)))


def rising(net, factor):
    """Later tokens have much larger scores, so the padding has the largest of all."""
    at = net.Unsqueeze(net.floats(net.positions()), [1])
    return net.Mul(net.Add(net.Abs("x"), at), factor)


def large_scores(net, factor, low):
    x = rising(net, factor)
    scores = net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))
    return net.MatMul(net.Softmax(net.Add(scores, net.key_bias(low))), x)


def mask_among_the_keys(net):
    """The mask's own value goes into a product, which then outweighs the mask."""
    keys = net.Sub(net.Transpose(net.Abs("x"), perm=[0, 2, 1]), net.key_bias())
    scores = net.MatMul(net.Add(net.Abs("x"), 1.0), keys)
    return net.Softmax(net.Add(scores, net.key_bias()))


def large_padded_keys(net, spoil):
    """With a full mask the keys are small. Only those of the padding outweigh the mask."""
    keys = net.Transpose(spoil(net.Add(net.Abs("x"), 1.0)), perm=[0, 2, 1])
    return net.Softmax(net.Add(net.MatMul(net.Abs("x"), keys), net.key_bias()))


def keys_over_the_mask(net):
    return large_padded_keys(net, lambda x: net.Div(x, net.Add(net.live(), 1e-12)))


def keys_with_an_integer_mask(net):
    large = net.floats(net.Unsqueeze(net.Mul(net.Sub(1, "mask"), 10**12), [2]))
    return large_padded_keys(net, lambda x: net.Add(x, large))


def hidden_infinity(net):
    return net.floats(net.Greater(net.mean_of_live(net.Div("x", net.live())), -9.0))


def suppression(net):
    scores = net.Sigmoid(net.Transpose(net.Slice("x", [0], [1], [2]), perm=[0, 2, 1]))
    return net.NonMaxSuppression("x", scores, [5], [0.5], [0.01])


def decoding_step(net):
    """x is a cache of keys and values, and a new token goes after it."""
    new = net.Tanh(net.Slice("x", [0], [1], [1]))
    cache = net.Concat("x", new, axis=1)
    bias = net.Concat(net.key_bias(), net.Mul(net.Slice(new, [0], [1], [2]), 0.0), axis=2)
    return net.attention(new, bias, cache), cache


def rows_as_columns(net):
    return net.Reshape(net.Transpose("x", perm=[1, 0, 2]), net.Shape("x"))


def quantised(net, x):
    return net.DequantizeLinear(*net.DynamicQuantizeLinear(x, outputs=3))


UNSAFE = {
    "a mean over the batch": ("B", lambda n: n.Sub("x", n.ReduceMean("x", axes=[0]))),
    "an outlier that couples rows": ("B", lambda n: centred_if_any(n, n.Greater("x", 6.0))),
    "a rare token that couples rows": ("B", lambda n: centred_if_any(n, n.Equal("x", 7.0))),
    "an expert with a capacity": ("B", expert_with_a_capacity),
    "NonZero": ("B", lambda n: n.NonZero(n.Equal("x", 7.0))),
    "TopK over the batch": ("B", lambda n: n.TopK("x", [2], axis=0, outputs=2)[0]),
    "NonMaxSuppression": ("B", suppression),
    "a Reshape that mixes rows": ("B", rows_as_columns),
    "the size as an output": ("B", lambda n: n.Shape("x")),
    "a mean with no mask": ("S", lambda n: n.ReduceMean(n.attention(), axes=[1])),
    "the last token": ("S", lambda n: n.Gather(n.placed(), -1, axis=1)),
    "positions from the end": ("S", lambda n: n.placed(n.Sub(n.length(), n.positions()))),
    "a switch for long contexts": ("S", switch_for_long_contexts),
    "a mask of -20": ("S", lambda n: large_scores(n, 3.0, -20.0)),
    "scores beyond a mask of -10,000": ("S", lambda n: large_scores(n, 100.0, -1e4)),
    "scores that hold the mask's value": ("S", mask_among_the_keys),
    "keys that are divided by the mask": ("S", keys_over_the_mask),
    "keys that hold an integer mask's value": ("S", keys_with_an_integer_mask),
    "an infinity that a comparison hides": ("S", hidden_infinity),
    "a cache that grows": ("S", decoding_step),
    "padding scattered through the output": ("S", lambda n: n.Reshape("x", [-1, WIDTH])),
    "quantised positions": ("S", lambda n: quantised(n, rising(n, 1.0))),
    "an index beyond its table": ("S", lambda n: n.Gather(n.noise(9), n.Mul(n.positions(), 2))),
}
SAFE = {
    "TopK within a row": ("B", lambda n: n.TopK("x", [2], outputs=2)[0]),
    "a cache, by rows": ("B", decoding_step),
    "quantised rows": ("B", lambda n: quantised(n, "x")),
    "rows folded into tokens": ("B", lambda n: n.Reshape("x", [-1, WIDTH])),
    "a masked mean": ("S", lambda n: n.mean_of_live(n.attention())),
    "the first token": ("S", lambda n: n.Gather(n.attention(), 0, axis=1)),
    "positions from the shape": ("S", lambda n: n.attention(n.placed())),
    "positions from a table": ("S", lambda n: n.Add("x", n.Gather(n.noise(8, 4), n.positions()))),
    "large scores under the lowest mask": ("S", lambda n: large_scores(n, 100.0, LOWEST)),
    "bounded scores under a mask of -10,000": (
        "S",
        lambda n: n.Softmax(n.Add(n.Tanh(n.scores(n.placed())), n.key_bias(-1e4))),
    ),
    "a causal mask": ("S", lambda n: n.attention(n.placed(), n.causal_bias())),
    "both masks": ("S", lambda n: n.attention(n.placed(), n.Add(n.causal_bias(), n.key_bias()))),
    "a norm between layers with an infinite mask": (
        "S",
        lambda n: n.attention(n.normed(n.attention(n.placed(), n.causal_bias(-math.inf)))),
    ),
    "a quantised norm of masked attention": ("B", lambda n: quantised(n, n.normed(n.attention()))),
    "a mask that chooses": (
        "S",
        lambda n: n.Softmax(
            n.Where(n.Unsqueeze(n.Cast("mask", to=TensorProto.BOOL), [1]), n.scores("x"), -math.inf)
        ),
    ),
}


def feeds():
    random = np.random.default_rng(0)
    for batch, length in ((2, 3), (3, 5), (4, 4), (5, 2)):
        feed = random_feed(random, batch, length)
        feed["x"][-1] *= 2
        feed["x"][:, 0, 0] = 7
        yield feed
        yield {**feed, "mask": np.ones_like(feed["mask"])}


def pad_blindly(session, proof, axis, feed, wanted):
    """Pads with no proof, and cuts each output to the wanted shape."""
    outputs = {output.name: Output((), (), False) for output in session.get_outputs()}
    proof.axes = {axis: Axis(axis, "mask" if axis == "S" else None, math.inf, False, outputs)}
    sizes = chunks.open_sizes(proof, {name: value.shape for name, value in feed.items()})
    (chunk,) = chunks.chunks(proof, feed, sizes, {**sizes, axis: 8}, list(outputs))
    got = session.run(None, chunk.padded())
    if got[0].dtype == np.int64:  # Nothing says where to cut a list of indices.
        return got
    return [a[tuple(map(slice, b.shape))] for a, b in zip(got, wanted, strict=True)]


@pytest.mark.parametrize("trap", UNSAFE)
def test_an_unsafe_axis_is_refused(trap):
    axis, function = UNSAFE[trap]
    proof, session = prove(built(function)), on_cpu(built(function))
    assert axis in proof.refusals

    def goes_wrong(feed):
        wanted = session.run(None, feed)
        try:
            return not agree(wanted, pad_blindly(session, proof, axis, feed, wanted))
        except Exception as error:
            assert "out of data bounds" in str(error)  # noqa: PT017
            return True

    assert any(map(goes_wrong, feeds()))


@pytest.mark.parametrize("trap", SAFE)
def test_a_safe_axis_is_proved_and_gives_the_same_answer(trap):
    axis, function = SAFE[trap]
    proof, session = prove(built(function)), on_cpu(built(function))
    assert axis in proof.axes, proof.refusals[axis]

    for feed in feeds():
        for size in (8, 1, 2) if proof.axes[axis].splits else (8,):
            assert agree(session.run(None, feed), run_padded(session, proof, feed, {axis: size}))


def test_the_last_live_token_is_safe_but_beyond_the_proof():
    last = lambda n: n.GatherND("x", n.Sub(n.ReduceSum("mask", [1]), 1), batch_dims=1)  # noqa: E731

    assert prove(built(last)).refusals["S"] == "at GatherND, the proof has no rule for it"


@pytest.mark.parametrize("row", [[0, 0, 0], [0, 1, 1], [1, 2, 1], [1, -1, 0]])
def test_a_mask_that_is_empty_begins_with_zero_or_is_not_binary_does_not_hold(row):
    proof = prove(built(lambda n: n.attention()))
    feed = random_feed(np.random.default_rng(0), 2, 3)
    assert chunks.holds(proof, proof.axes["S"], feed)

    feed["mask"][1] = row

    assert not chunks.holds(proof, proof.axes["S"], feed)


def test_a_nan_from_the_padding_is_noticed():
    model = built(lambda n: n.mean_of_live(n.Div("x", n.live())))
    feed = {**random_feed(np.random.default_rng(0), 2, 3), "mask": np.ones((2, 3), np.int64)}
    assert np.isfinite(on_cpu(model).run(None, feed)).all()

    with pytest.raises(chunks.PaddingLeaked):
        run_padded(on_cpu(model), prove(model), feed, {"S": 4})


@pytest.mark.parametrize("low", [-1e9, LOWEST, -math.inf])
def test_in_fp16_no_mask_outweighs_scores_that_have_no_bound(low):
    """MIGraphX clamps as it converts, so each of these masks becomes -65,504."""
    unbounded = built(lambda n: n.attention("x", n.causal_bias(low)))
    bounded = built(lambda n: n.Softmax(n.Add(n.Tanh(n.scores("x")), n.causal_bias(low))))

    assert list(prove(unbounded).axes) == ["B", "S"]
    assert list(prove(unbounded, half=True).axes) == ["B"]
    assert list(prove(bounded, half=True).axes) == ["B", "S"]


def test_a_model_that_narrows_its_own_scores_is_treated_as_fp16():
    def narrowed(net):
        x = net.Cast("x", to=TensorProto.FLOAT16)
        scores = net.Cast(net.MatMul(x, net.Transpose(x, perm=[0, 2, 1])), to=FLOAT)
        return net.Softmax(net.Add(scores, net.key_bias(-65504.0)))

    assert list(prove(built(narrowed)).axes) == ["B"]


def on_its_side(net):
    return net.Transpose("x", perm=[0, 2, 1])


@pytest.mark.parametrize(
    ("function", "opset"),
    [
        (lambda n: n.Sum("x", np.ones((1, 1, WIDTH))), 7),
        (lambda n: n.Max("x", np.ones((1, 1, WIDTH))), 7),
        (lambda n: n.BiasGelu(on_its_side(n), np.ones(1), domain="com.microsoft"), 17),
        (lambda n: n.FastGelu(on_its_side(n), np.ones(1), domain="com.microsoft"), 17),
    ],
)
def test_a_size_of_one_that_does_not_broadcast_is_refused(function, opset):
    """Chunks of one token would hide the error."""
    model, random = built(function, opset), np.random.default_rng(0)
    on_cpu(model).run(None, random_feed(random, 1, 1))
    with pytest.raises((Fail, InvalidArgument)):
        on_cpu(model).run(None, random_feed(random, 1, 2))

    assert "S" in prove(model).refusals


@pytest.mark.parametrize(
    ("function", "is_proved"),
    [
        (lambda n: n.Resize("x", "", [1.0, 1.0, 2.0], mode="linear"), False),
        (lambda n: n.Resize(n.Flatten("x"), "", [1.0, 2.0], mode="cubic"), False),
        (lambda n: n.Resize("x", "", [1.0, 1.0, 2.0]), True),
        (lambda n: n.Resize(n.Unsqueeze("x", [1]), "", [1.0, 1.0, 1.0, 2.0], mode="linear"), True),
    ],
)
def test_a_resize_that_blends_the_rows_is_refused(function, is_proved):
    session, feed = on_cpu(built(function)), random_feed(np.random.default_rng(0), 2, 3)
    feed["x"][1] = np.inf
    (whole,), (alone,) = (session.run(None, {k: v[:n] for k, v in feed.items()}) for n in (2, 1))
    assert agree([whole[:1]], [alone]) == is_proved

    assert ("B" in prove(built(function)).axes) == is_proved


def test_a_pooled_side_may_be_empty():
    def rows_if_empty(net):
        side = net.Shape(net.MaxPool(on_its_side(net), kernel_shape=[2]), start=2)
        return net.Add("x", net.floats(net.Where(net.Equal(side, [0]), net.Shape("x", end=1), [0])))

    feed = random_feed(np.random.default_rng(0), 3, 1)
    assert agree([feed["x"] + 3], on_cpu(built(rows_if_empty)).run(None, feed))

    assert "B" in prove(built(rows_if_empty)).refusals


@pytest.mark.parametrize(("divisor", "is_proved"), [(-1, False), (2, True)])
def test_padding_that_could_overflow_an_integer_division_is_refused(divisor, is_proved):
    """An infinity becomes the lowest integer, and dividing that by -1 ends the process on x86."""
    model = built(lambda n: n.Div(n.Cast(n.placed(), to=INT64), np.full(WIDTH, divisor)))

    assert ("S" in prove(model).axes) == is_proved


MAY_BE_NAN = {
    "a logarithm": lambda n: n.Log("x"),
    "a root": lambda n: n.Sqrt("x"),
    "a power": lambda n: n.Pow("x", 0.5),
    "a division by the mask": lambda n: n.Div(n.Mul("x", n.live()), n.live()),
    "a norm with no epsilon": lambda n: n.normed(n.Mul("x", n.live()), 0.0),
    "a fused one": lambda n: n.LayerNormalization(n.Mul("x", n.live()), [1.0] * 4, epsilon=0.0),
    "an exponential": lambda n: n.Sin(n.Exp(n.Mul("x", 99.0))),
    "an infinite mask": lambda n: n.key_bias(-math.inf),
    "two of the lowest": lambda n: n.Sin(n.Add(n.key_bias(LOWEST), n.key_bias(LOWEST))),
    "fp16": lambda n: n.Sin(n.floats(n.Cast(n.Mul(n.Mul("x", 999.0), 999.0), to=10))),
}


@pytest.mark.parametrize("source", MAY_BE_NAN)
def test_no_maximum_is_taken_where_there_may_be_a_nan(source):
    """A kernel's answer then depends on the tensor's size, and may itself be finite."""
    make = MAY_BE_NAN[source]
    assert np.isnan(on_cpu(built(make)).run(None, next(feeds()))).any()

    for extreme in (quantised, lambda n, x: n.ReduceMax(x), lambda n, x: n.ReduceMin(x, axes=[2])):
        assert "NaN" in prove(built(lambda n: extreme(n, make(n)))).refusals["B"]  # noqa: B023


@pytest.mark.parametrize(
    ("name", "value"), [("x", math.nan), ("x", -math.inf), ("x", 1e30), ("mask", 3)]
)
def test_a_feed_that_could_bring_a_nan_to_a_maximum_does_not_hold(name, value):
    plain = lambda n: n.attention("x", n.key_bias(LOWEST))  # noqa: E731
    proofs = prove(built(plain)), prove(built(lambda n: quantised(n, plain(n))))
    feed = random_feed(np.random.default_rng(0), 2, 3)
    assert all(chunks.holds(proof, proof.axes["B"], feed) for proof in proofs)

    feed[name][1, 1] = value

    assert np.isnan(on_cpu(built(plain)).run(None, feed)).any()
    assert [chunks.holds(proof, proof.axes["B"], feed) for proof in proofs] == [True, False]


def test_an_axis_that_the_model_still_declares_as_fixed_further_on_is_not_padded():
    """People open a batch by editing the input alone. ONNX Runtime believes the other shapes."""
    x = helper.make_tensor_value_info("x", FLOAT, ["B", 4])
    nodes = [
        helper.make_node("Relu", ["x"], ["t"]),
        helper.make_node("Shape", ["t"], ["shape"]),
        helper.make_node("ConstantOfShape", ["shape"], ["zeros"]),
        helper.make_node("ReduceMean", ["zeros"], ["column"], axes=[1]),
        helper.make_node("Concat", ["t", "column"], ["y"], axis=1),
    ]
    graph = helper.make_graph(nodes, "", [x], [helper.make_tensor_value_info("y", FLOAT, None)])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    assert "B" in prove(model.SerializeToString()).axes

    model.graph.value_info.append(helper.make_tensor_value_info("t", FLOAT, [1, 4]))
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=[CPU])
    session.run(None, {"x": np.ones((1, 4), np.float32)})
    with pytest.raises(Fail):
        session.run(None, {"x": np.ones((8, 4), np.float32)})
    assert "declares t with the fixed size 1" in prove(model.SerializeToString()).refusals["B"]
