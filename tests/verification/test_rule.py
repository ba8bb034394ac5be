"""The rule that compares two answers. The CPU's are real, and the GPU's are made from them."""

import tracemalloc

import numpy as np
import pytest
from onnx import TensorProto, helper

from ortrocm.model.graph import read_graph
from ortrocm.verification import ties
from ortrocm.verification.rule import Rule, Tolerance, Verdict
from ortrocm.verification.sensitivity import Mark, trace

from .support import graph_of, layers, node, noise, on_cpu

IDS = {"x": np.arange(12).reshape(3, 4)}


def verdict(model, feed, spoil, precision="fp32", tolerance=None):
    def run(feed):
        return {"y": on_cpu(model, feed)[0]}

    rule, cpu = Rule(trace(read_graph(model), precision), tolerance), run(feed)
    (finding,) = rule.judge(feed, {"y": spoil(cpu["y"].copy())}, cpu, run)
    return finding.verdict


def first_is(value):
    def spoil(y):
        y.flat[0] = value
        return y

    return spoil


@pytest.mark.parametrize(
    ("spoil", "expected"),
    [
        (lambda y: y * 1.01, Verdict.AGREES),
        (lambda y: y * 1.05, Verdict.SUSPECT),
        (lambda y: y * 0, Verdict.SUSPECT),
        (lambda y: y[::-1], Verdict.SUSPECT),
        (first_is(np.nan), Verdict.SUSPECT),
        (first_is(np.inf), Verdict.UNCLEAR),
        (lambda y: y + np.inf, Verdict.SUSPECT),
        (lambda y: y.T, Verdict.WRONG),
        (lambda y: y.astype(np.float16), Verdict.WRONG),
    ],
)
def test_a_smooth_model(spoil, expected):
    assert verdict(layers(), noise(), spoil) is expected


@pytest.mark.parametrize(("precision", "allowed"), [("fp16", 0.2), ("bf16", 0.5), ("int8", 0.5)])
def test_a_coarser_precision_allows_more(precision, allowed):
    model, feed = layers(), noise()
    assert verdict(model, feed, lambda y: y * (0.99 + allowed), precision) is Verdict.AGREES
    assert verdict(model, feed, lambda y: y * (1.01 + allowed), precision) is Verdict.SUSPECT


def test_a_models_own_types_set_its_precision():
    def precision(*nodes):
        return trace(read_graph(graph_of(nodes, noise(), scale=np.float32(1)))).precision

    assert precision(node("Relu", ["x"], ["y"])) == "fp32"
    assert precision(node("Cast", ["x"], ["y"], to=TensorProto.FLOAT16)) == "fp16"
    assert precision(node("QuantizeLinear", ["x", "scale"], ["y"])) == "int8"


def test_a_constant_input_proves_nothing_either_way():
    ones = {"x": np.ones((4, 8), np.float32)}
    assert verdict(layers(), ones, lambda y: y) is Verdict.UNTELLING
    assert verdict(layers(), ones, lambda y: -y) is Verdict.UNCLEAR


def test_an_answer_of_zeros_proves_nothing_either_way():
    model = graph_of([node("Sub", ["x", "x"], ["y"])], noise())
    assert verdict(model, noise(), lambda y: y) is Verdict.UNTELLING
    assert verdict(model, noise(), lambda y: y + 1) is Verdict.UNCLEAR


def test_a_mask_does_not_hide_the_numbers_beside_it():
    mask = np.array([-1e9, *[0] * 7], np.float32)
    model = graph_of([node("Add", ["x", "mask"], ["y"])], noise(), mask=mask)
    assert verdict(model, noise(), lambda y: y.clip(-65504), "fp16") is Verdict.AGREES
    assert verdict(model, noise(), lambda y: y.clip(-0.5)) is Verdict.SUSPECT


def test_a_model_that_magnifies_rounding_is_excused():
    nodes = [node("Mul", ["x", "big"], ["t"]), node("Sin", ["t"], ["y"])]
    assert verdict(graph_of(nodes, noise(), big=np.float32(1e6)), noise(), abs) is Verdict.UNCLEAR
    assert verdict(graph_of(nodes, noise(), big=np.float32(3)), noise(), abs) is Verdict.SUSPECT


@pytest.mark.parametrize(
    "jump",
    [
        node("ArgMax", ["t"], ["y"]),
        node("Floor", ["t"], ["y"]),
        node("NonZero", ["t"], ["y"]),
        node("Cast", ["t"], ["y"], to=TensorProto.INT32),
    ],
    ids=lambda jump: jump.op_type,
)
def test_a_jump_excuses_what_a_tie_could_do_and_no_more(jump):
    model = layers(then=[jump])
    assert verdict(model, noise(), lambda y: y) is Verdict.AGREES
    assert verdict(model, noise(), first_is(20)) is Verdict.UNCLEAR
    assert verdict(model, noise(), lambda y: y[..., 1:]) is Verdict.UNCLEAR
    assert verdict(model, noise(), lambda y: y + 20) is Verdict.SUSPECT
    assert verdict(model, noise(), lambda y: y[..., :0]) is Verdict.SUSPECT
    assert verdict(model, noise(), lambda y: y + 20, "fp16") is Verdict.UNCLEAR


@pytest.mark.parametrize("runner_up", [1 - 1e-6, 1 - 1e-5])
@pytest.mark.parametrize("place", [0, 1])
def test_a_near_tie_excuses_any_other_winner(runner_up, place):
    nodes = [node("Sinh", ["x"], ["t"]), node("ArgMax", ["t"], ["y"], axis=1)]
    feed = {"x": np.float32([[1, 1, 0.5]])}
    model = graph_of(nodes, feed)
    feed["x"][0, place] = runner_up
    assert verdict(model, feed, lambda y: 1 - y) is Verdict.UNCLEAR
    feed["x"][0] = 0.5, 1, 0
    assert verdict(model, feed, lambda y: 1 - y) is Verdict.SUSPECT


def test_saturated_scores_may_come_in_any_order():
    nodes = [
        node("Sigmoid", ["x"], ["scores"]),
        node("TopK", ["scores", "six"], ["best", "places"]),
        node("GatherElements", ["x", "places"], ["y"], axis=1),
    ]
    feed = {"x": 100 + 10 * noise()["x"]}
    model = graph_of(nodes, feed, six=[6])
    assert verdict(model, feed, lambda y: feed["x"][:, :1:-1]) is Verdict.UNCLEAR
    assert verdict(model, feed, lambda y: y / 2) is Verdict.SUSPECT


def test_a_jump_does_not_excuse_a_nan():
    model = layers(then=[node("Floor", ["t"], ["whole"]), node("Add", ["whole", "t"], ["y"])])
    assert verdict(model, noise(), first_is(np.nan)) is Verdict.SUSPECT


def test_an_infinity_that_is_clamped_does_not_agree():
    mask = np.array([np.inf, *[0] * 7], np.float32)
    model = graph_of([node("Add", ["x", "mask"], ["y"])], noise(), mask=mask)
    assert verdict(model, noise(), lambda y: y) is Verdict.AGREES
    assert verdict(model, noise(), np.nan_to_num) is Verdict.UNCLEAR


def test_a_jump_on_whole_numbers_is_exact():
    nodes = [
        node("Cast", ["x"], ["real"], to=TensorProto.FLOAT),
        node("Sub", ["real", "one"], ["less"]),
        node("Cast", ["less"], ["y"], to=TensorProto.INT64),
    ]
    assert verdict(graph_of(nodes, IDS, one=np.float32(1)), IDS, first_is(0)) is Verdict.SUSPECT
    assert verdict(graph_of(nodes, IDS, one=np.float32(0.9)), IDS, first_is(1)) is Verdict.UNCLEAR


def test_padded_indices_condemn():
    model = layers(then=[node("Relu", ["t"], ["r"]), node("NonZero", ["r"], ["y"])])
    assert verdict(model, noise(), lambda y: np.pad(y, ((0, 0), (0, 9)))) is Verdict.WRONG


def test_a_random_output_is_not_compared():
    model = layers(then=[node("RandomNormalLike", ["t"], ["y"])])
    assert verdict(model, noise(), lambda y: y + 5) is Verdict.UNTELLING


def test_a_sequence_is_compared_tensor_by_tensor():
    model = layers(then=[node("SplitToSequence", ["t"], ["y"])])
    assert verdict(model, noise(), lambda y: y) is Verdict.AGREES
    assert verdict(model, noise(), lambda y: y[::-1]) is Verdict.SUSPECT
    assert verdict(model, noise(), lambda y: y[1:]) is Verdict.WRONG


def test_a_users_tolerance_bounds_each_element():
    def within(rtol):
        return verdict(layers(), noise(), lambda y: y * 1.001, tolerance=Tolerance(rtol, 0))

    assert (within(2e-3), within(5e-4)) == (Verdict.AGREES, Verdict.SUSPECT)


def test_a_jump_is_followed_out_of_a_subgraph_and_through_unsorted_nodes():
    inner = helper.make_value_info("z", helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    branch = helper.make_graph([node("Floor", ["t"], ["z"])], "branch", [], [inner])
    nodes = [
        node("Relu", ["u"], ["y"]),
        node("If", ["yes"], ["u"], then_branch=branch, else_branch=branch),
        node("Sinh", ["x"], ["t"]),
    ]
    assert Mark.JUMP in trace(read_graph(graph_of(nodes, noise(), yes=True))).marks["y"]


def test_a_model_whose_inputs_are_fp16_can_be_suspect():
    feed = {"x": noise()["x"].astype(np.float16)}
    model = graph_of([node("Tanh", ["x"], ["y"])], feed)
    assert verdict(model, feed, lambda y: -y) is Verdict.SUSPECT


def test_a_single_number_that_swallows_the_nudge_can_be_suspect():
    nodes = [node("ReduceMean", ["x"], ["t"]), node("Add", ["t", "four"], ["y"])]
    model = graph_of(nodes, noise(), four=np.float32(4))
    assert verdict(model, noise(), lambda y: y * 0.67) is Verdict.SUSPECT


@pytest.mark.parametrize(("shift", "expected"), [(0, True), (1e9, False)])
def test_numbers_in_common_are_sought_without_a_copy_of_the_answer(shift, expected):
    cpu = np.arange(1 << 23, dtype=np.float32)
    gpu = np.split(cpu[::-1] + np.float32(shift), [1000])
    tracemalloc.start()
    try:
        assert ties.have_much_in_common(gpu, [cpu]) is expected
        assert tracemalloc.get_traced_memory()[1] < cpu.nbytes / 4
    finally:
        tracemalloc.stop()


def test_each_tensor_of_a_sequence_counts_by_its_size():
    large, small = np.arange(1.0, 1e6), 1e8 + np.arange(4000.0)
    assert not ties.have_much_in_common([large, small], [-large, small])


@pytest.mark.parametrize(
    "feed",
    [
        {"x": noise()["x"], "z": noise(1)["x"].astype(np.float16)},
        {"x": IDS["x"], "z": np.zeros((3, 4), np.float32)},
        {"x": IDS["x"], "z": np.float32([[0, 0, 0, -1e9]])},
    ],
    ids=["two precisions", "a state of zeros", "a mask"],
)
def test_a_second_input_excuses_no_error(feed):
    casts = [node("Cast", [name], [2 * name], to=TensorProto.FLOAT) for name in feed]
    model = graph_of(
        [*casts, node("Add", ["xx", "zz"], ["t"]), node("Softmax", ["t"], ["y"])], feed
    )
    assert verdict(model, feed, lambda y: y * 6) is Verdict.SUSPECT


def test_an_infinite_mask_excuses_only_a_few_nans():
    mask = np.float32([0] * 7 + [-np.inf])
    model = graph_of([node("Add", ["x", "mask"], ["y"])], noise(), mask=mask)
    assert verdict(model, noise(), first_is(np.nan)) is Verdict.UNCLEAR
    assert verdict(model, noise(), lambda y: y * np.nan) is Verdict.SUSPECT


def test_a_maps_keys_do_not_outweigh_its_values():
    feed = {"x": noise(rows=125)["x"].reshape(1, 1000)}
    labelled = node("ZipMap", ["t"], ["y"], domain="ai.onnx.ml", classlabels_int64s=range(1000))
    model = graph_of([node("Softmax", ["x"], ["t"]), labelled], feed)
    assert verdict(model, feed, lambda y: y) is Verdict.AGREES
    assert verdict(model, feed, lambda y: [dict.fromkeys(y[0], 0.0)]) is Verdict.SUSPECT


def test_whole_numbers_are_compared_to_the_last_bit():
    feed = {"x": np.int64([[2**60 + 1, 2**61 + 7]])}
    model = graph_of([node("Identity", ["x"], ["y"])], feed)
    assert verdict(model, feed, lambda y: y.astype(float).astype(np.int64)) is Verdict.SUSPECT


@pytest.mark.parametrize(("last", "expected"), [("Flatten", "UNCLEAR"), ("Sinh", "SUSPECT")])
def test_any_saturated_score_may_win(last, expected):
    """The CPU's Tanh gives 1 for both 9 and 10, and NumPy's does not."""
    feed = {"x": np.float32([[0, 9, 10]] if last == "Flatten" else [[0, 1, 0.5]])}
    nodes = [node("Tanh", ["x"], ["s"]), node(last, ["s"], ["t"])]
    model = graph_of([*nodes, node("ArgMax", ["t"], ["y"], axis=1)], feed)
    assert verdict(model, feed, lambda y: y + 1) is Verdict[expected]
