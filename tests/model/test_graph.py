"""Our reader of a model's graph, against what the onnx package wrote."""

import mmap
import tracemalloc

import numpy
import pytest
from onnx import TensorProto, helper, numpy_helper

from ortrocm.model.graph import DTYPES, Value, read_graph, read_values


def serialized(nodes=(), inputs=(), outputs=(), weights=(), sparse=None, **keywords):
    graph = helper.make_graph(nodes, "g", inputs, outputs, weights, sparse_initializer=sparse)
    return helper.make_model(graph, **keywords).SerializeToString()


def test_nodes_keep_their_domains_connections_and_attributes():
    plain = {"i": -3, "zero": 0, "f": 0.5, "s": "é", "ints": [1, -2], "fs": [0.25], "ss": ["a", ""]}
    inner = helper.make_graph([helper.make_node("Neg", ["x"], ["n"])], "inner", [], [])
    table = numpy_helper.from_array(numpy.arange(3))
    nodes = [
        helper.make_node("Clip", ["x", "", "top"], ["y"], "first", domain="ai.onnx", **plain),
        helper.make_node("Own", ["y"], ["z"], domain="mine", t=table, g=inner, gs=[inner, inner]),
    ]
    opsets = [helper.make_opsetid("ai.onnx", 17), helper.make_opsetid("mine", 2)]
    own = helper.make_function("mine", "Own", [], [], [], opsets)

    graph = read_graph(serialized(nodes, opset_imports=opsets, functions=[own], ir_version=8))

    first, second = graph.nodes
    assert (first.name, first.domain, first.op_type) == ("first", "", "Clip")
    assert (first.inputs, first.outputs, first.attributes) == (("x", "", "top"), ("y",), plain)
    assert second.domain == "mine"
    assert second.attributes["t"].values.tolist() == [0, 1, 2]
    assert [subgraph.nodes[0].op_type for subgraph in second.subgraphs] == ["Neg"] * 3
    assert (graph.ir_version, graph.opsets) == (8, {"": 17, "mine": 2})
    assert graph.functions == {("mine", "Own")}


def test_inputs_and_outputs_keep_their_types_and_named_sizes():
    inputs = [
        helper.make_tensor_value_info("ids", TensorProto.INT64, ["batch", None, 3, 0, -1]),
        helper.make_tensor_value_info("scalar", TensorProto.FLOAT, []),
        helper.make_tensor_value_info("any rank", TensorProto.FLOAT, None),
    ]
    outputs = [helper.make_tensor_sequence_value_info("list", TensorProto.FLOAT, [1])]

    graph = read_graph(serialized(inputs=inputs, outputs=outputs))

    assert graph.inputs == [
        Value("ids", 7, ("batch", None, 3, 0, -1)),
        Value("scalar", 1, ()),
        Value("any rank", 1, None),
    ]
    assert graph.outputs == [Value("list", 0, None)]


@pytest.mark.parametrize("raw", [True, False])
@pytest.mark.parametrize("element_type", DTYPES)
def test_small_values_are_read_in_either_encoding(element_type, raw):
    array = numpy.array([[0, 1, -2], [100, -1, 7]]).astype(DTYPES[element_type])
    weight = helper.make_tensor("w", element_type, (2, 3), array.tobytes() if raw else array, raw)

    values = read_graph(serialized(weights=[weight])).initializers["w"].values

    assert values.dtype == array.dtype
    assert values.tolist() == array.tolist()


def test_large_values_are_read_only_on_request(tmp_path):
    array = numpy.arange(2**20, dtype=numpy.float32).reshape(1024, 1024)
    small = numpy_helper.from_array(numpy.ones(2), "small")
    path = tmp_path / "model.onnx"
    path.write_bytes(serialized(weights=[numpy_helper.from_array(array, "w"), small]))

    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as model:
        tracemalloc.start()
        weights = read_graph(model).initializers
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        requested = read_values(model, weights["w"])

    assert peak < array.nbytes / 20
    assert (weights["w"].shape, weights["w"].values) == ((1024, 1024), None)
    assert (requested == array).all()
    assert weights["small"].values.tolist() == [1, 1]


def test_external_sparse_and_foreign_values_are_left_unknown():
    external = TensorProto(name="e", data_type=1, dims=[2], data_location=TensorProto.EXTERNAL)
    words = helper.make_tensor("t", TensorProto.STRING, [1], [b"word"])
    one, at = numpy_helper.from_array(numpy.ones(1), "s"), numpy_helper.from_array(numpy.array([3]))
    model = serialized(weights=[external, words], sparse=[helper.make_sparse_tensor(one, at, [9])])

    found = read_graph(model).initializers

    assert {name: w.shape for name, w in found.items()} == {"e": (2,), "t": (1,), "s": (9,)}
    assert all(w.values is None and read_values(model, w) is None for w in found.values())


def test_a_graph_in_two_parts_is_merged_as_protobuf_does():
    parts = [serialized([helper.make_node(op, ["x"], [op])]) for op in ("Neg", "Abs")]

    assert [node.op_type for node in read_graph(b"".join(parts)).nodes] == ["Neg", "Abs"]


@pytest.mark.parametrize(
    "model", [b"", b"\x14\0\0\0ORTM", b"not a model", serialized()[:-1], b"\x3a\x02\x0a\x05"]
)
def test_what_is_not_onnx_is_a_value_error(model):
    with pytest.raises(ValueError, match="the model"):
        read_graph(model)
