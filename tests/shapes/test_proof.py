"""What the proof says of real models, and that it refuses whatever it does not know."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from ortrocm.shapes import rules
from ortrocm.shapes.proof import OPSETS, prove
from tests.models import minilm
from tests.shapes.support import FLOAT, WIDTH, Net, agree, built, on_cpu, random_feed, run_padded

FUSED = {"domain": "com.microsoft"}


def test_minilm_pads_its_tokens_and_splits_its_batch():
    with open(minilm(), "rb") as file:
        model = file.read()
    ids = np.random.default_rng(0).integers(1000, 9000, (3, 7))
    mask = (np.arange(7) < [[7], [2], [5]]).astype(np.int64)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}

    proof, session = prove(model), on_cpu(model)

    assert str(proof) == (
        "pads batch_size (also split) and sequence_length (masked by attention_mask, up to 512)"
    )
    padded = run_padded(session, proof, feed, {"batch_size": 2, "sequence_length": 16})
    assert agree(session.run(None, feed), padded)
    assert "at Softmax '/encoder/layer.0/attention/self/Softmax'" in str(prove(model, half=True))


def branch(net):
    body = helper.make_graph([helper.make_node("Neg", ["x"], ["n"])], "body", [], [])
    return net.If(True, then_branch=body, else_branch=body)


ONES = np.ones(WIDTH)
UNKNOWN = {
    "an operator": (lambda n: n.Hardmax("x"), "at Hardmax, the proof has no rule for it"),
    "a domain": (lambda n: n.Relu("x", domain="mine"), "at mine.Relu, the proof has no rule"),
    "an attribute": (lambda n: n.Relu("x", across=1), "its attribute across is not known"),
    "a subgraph": (branch, "at If, the proof has no rule"),
    "chance": (lambda n: n.RandomNormalLike("x"), "the proof has no rule"),
    "a dropout in training": (lambda n: n.Dropout("x", 0.5, True), "it may be random"),
    "a further input": (lambda n: n.Pad("x", [1, 1], 0.0, [0]), "a form that is not known"),
    "a further output": (
        lambda n: n.MaxPool("x", kernel_shape=[1], outputs=2)[1],
        "an output that the proof does not know",
    ),
    "a norm in training": (
        lambda n: n.BatchNormalization("x", ONES, ONES, ONES, ONES, training_mode=1),
        "it is training",
    ),
    "a type": (lambda n: n.Cast("x", to=TensorProto.STRING), "a type that the proof does not know"),
    "a missing tensor": (lambda n: n.Add("x", "later"), "the graph is not in order"),
    "a size from the data": (lambda n: n.Reshape("x", n.ReduceMax("mask", axes=[0])), "not known"),
    "a division by padded integers": (lambda n: n.Div(1, n.positions(axis=0)), "divide by zero"),
}


@pytest.mark.parametrize("kind", UNKNOWN)
def test_what_is_not_known_is_refused_by_name(kind):
    function, reason = UNKNOWN[kind]

    assert reason in prove(built(function)).refusals["B"]


@pytest.mark.parametrize("opset", [OPSETS[""].start - 1, OPSETS[""].stop])
def test_another_opset_is_refused(opset):
    proof = prove(built(lambda n: n.Relu("x"), opset))

    assert proof.refusals["B"] == f"at Relu, the proof does not know opset {opset}"


def test_a_function_with_the_name_of_an_operator_is_refused():
    net = Net()
    own = helper.make_function("com.microsoft", "Gelu", ["a"], ["b"], [], [])
    output = net.Gelu("x", **FUSED)

    assert "B" in prove(net.model(output)).axes
    assert "the model defines it itself" in prove(net.model(output, functions=[own])).refusals["B"]


@pytest.mark.parametrize(
    ("inputs", "obstacle"),
    [
        ({"x": (FLOAT, [1, 2])}, "its inputs have no open axis"),
        ({"x": (FLOAT, None)}, "the input x is not a tensor of numbers with a known rank"),
        ({"x": (TensorProto.STRING, ["B"])}, "the input x is not a tensor of numbers"),
        ({"x": (FLOAT, [None] * 9)}, "more than 8 open axes"),
    ],
)
def test_inputs_that_stand_in_the_way(inputs, obstacle):
    net = Net()
    net.inputs = inputs

    assert obstacle in str(prove(net.model(net.Identity("x"))))


def test_bytes_that_are_not_onnx_prove_nothing():
    assert str(prove(b"\x14\0\0\0ORTM")).endswith("ONNX Runtime's own format")


def test_a_size_that_the_session_has_fixed_is_not_open():
    declared = {"x": [2, "S", WIDTH], "mask": [2, "S"]}

    assert list(prove(built(lambda n: n.Relu("x")), declared=declared).axes) == ["S"]


def test_axes_without_a_name_are_not_taken_for_one():
    net = Net()
    net.inputs = {"x": (FLOAT, ["?", WIDTH]), "y": (FLOAT, ["?", WIDTH])}

    assert list(prove(net.model(net.Add("x", "y"))).refusals) == ["x[0]", "y[0]"]


def test_before_opset_13_softmax_spans_all_later_axes():
    function = lambda n: n.Softmax(n.Transpose("x", perm=[0, 2, 1]), axis=1)  # noqa: E731

    assert [list(prove(built(function, opset)).axes) for opset in (12, 13)] == [["B"], ["B", "S"]]


def test_a_table_limits_the_axis():
    sliced = built(lambda n: n.Add("x", n.Slice(n.noise(6, WIDTH), [0], n.Shape("mask", start=1))))
    gathered = built(lambda n: n.Add("x", n.Gather(n.noise(9, WIDTH), n.positions())))

    assert [prove(model).axes["S"].limit for model in (sliced, gathered)] == [6, 9]


def test_one_mask_does_not_serve_two_axes():
    both = lambda n: [n.ReduceSum(n.Mul("x", n.live()), [axis]) for axis in (0, 1)]  # noqa: E731

    assert [axis.mask for axis in prove(built(both)).axes.values()] == ["mask"]


def test_fused_layers_pad_only_under_a_mask_that_is_low_enough():
    def encoder(low):
        net = Net()
        net.inputs = {name: (TensorProto.INT32, ["B", "S"]) for name in ("ids", "mask")}
        tables = net.noise(5, WIDTH), net.noise(12, WIDTH), "", ONES, ONES
        x, _ = net.EmbedLayerNormalization("ids", "", *tables, outputs=2, **FUSED)
        weights = net.noise(WIDTH, 3 * WIDTH), net.noise(3 * WIDTH)
        y = net.Attention(x, *weights, "mask", num_heads=2, mask_filter_value=low, **FUSED)
        return net.model(net.SkipLayerNormalization(x, y, ONES, **FUSED))

    mask = random_feed(np.random.default_rng(0), 3, 5)["mask"].astype(np.int32)
    feed = {"ids": np.arange(15, dtype=np.int32).reshape(3, 5) % 4, "mask": mask}
    proof, session = prove(encoder(-1e9)), on_cpu(encoder(-1e9))

    assert str(proof) == "pads B (also split) and S (masked by mask, up to 12)"
    assert agree(session.run(None, feed), run_padded(session, proof, feed, {"B": 2, "S": 12}))
    assert list(prove(encoder(-1e4)).axes) == ["B"]


MOVERS = "Concat Expand Flatten Gather Reshape Slice Split Squeeze Transpose Unsqueeze Where"
OPERANDS = {
    **{name: [ONES] for name in ("Add", "Sub", "Mul", "Div", "Pow", "LayerNormalization")},
    **{name: [np.ones((WIDTH, WIDTH))] for name in ("MatMul", "Gemm")},
    "BiasGelu": [ONES],
    "SkipLayerNormalization": ["x", ONES],
    "Attention": [np.ones((WIDTH, 3 * WIDTH)), np.ones(3 * WIDTH)],
}


@pytest.mark.parametrize("operator", sorted(rules.KEEP_NAN - set(MOVERS.split())))
def test_operators_that_are_trusted_to_keep_a_nan_do(operator):
    """Part of a model may run on the CPU, whose kernels clamp their arguments."""
    domain, _, name = operator.rpartition(".")
    attributes = {"Cast": {"to": TensorProto.FLOAT16}, "Attention": {"num_heads": 2}}.get(name, {})
    net = Net(20)
    x = net.Flatten("x", axis=2) if name == "Gemm" else "x"
    output = getattr(net, name)(x, *OPERANDS.get(name, []), domain=domain, **attributes)
    session, feed = on_cpu(net.model(output)), random_feed(np.random.default_rng(0), 3, 9)
    feed["x"] = np.abs(feed["x"]) + 1
    (before,) = session.run(None, feed)

    for place in np.ndindex(3, 2, WIDTH):
        spoilt = feed["x"].copy()
        spoilt[place] = np.nan
        (after,) = session.run(None, {**feed, "x": spoilt})
        assert np.isnan(after).any()
        assert (np.isnan(after) | (after == before)).all()


def test_every_rule_is_for_an_operator_that_exists():
    known = {schema.name for schema in onnx.defs.get_all_schemas()}

    assert {name for name in rules.RULES if "." not in name} <= known
    assert rules.RULES.keys() >= rules.KEEP_NAN
