import onnx
import pytest
from onnx import helper

from ortrocm.model.files import Reading
from ortrocm.model.outline import read_outline
from tests.models import model


def outline_of(*nodes, functions=()):
    whole = onnx.load_from_string(model(nodes, [1]))
    whole.functions.extend(functions)
    return read_outline(whole.SerializeToString())


def function_of(node, **keywords):
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_function("local", "F", ["x"], ["y"], [node], opsets, **keywords)


CALL = helper.make_node("F", ["x"], ["y"], domain="local")


def test_a_function_is_judged_by_its_body():
    plain = outline_of(CALL, functions=[function_of(helper.make_node("Relu", ["x"], ["y"]))])
    assert (plain.unlisted, plain.has_generator, plain.has_subgraphs) == (set(), False, False)
    assert outline_of(CALL).unlisted == {("local", "F")}
    noisy = function_of(helper.make_node("Bernoulli", ["x"], ["y"]))
    assert outline_of(CALL, functions=[noisy]).has_generator


def test_a_graph_in_a_functions_default_attribute_is_seen():
    body = helper.make_graph([helper.make_node("RandomNormal", [], ["y"])], "body", [], [])
    loop = helper.make_node("Loop", ["", "", "x"], ["y"])
    loop.attribute.add(name="body", ref_attr_name="body", type=onnx.AttributeProto.GRAPH)
    function = function_of(loop, attribute_protos=[helper.make_attribute("body", body)])
    outline = outline_of(CALL, functions=[function])
    assert (outline.has_subgraphs, outline.has_generator) == (True, True)


def test_training_modes_are_not_stateless():
    assert not outline_of(helper.make_node("Dropout", ["x", "ratio"], ["y"])).has_generator
    assert outline_of(helper.make_node("Dropout", ["x", "", "trains"], ["y"])).has_generator
    assert not outline_of(helper.make_node("BatchNormalization", ["x"], ["y"])).unlisted
    assert outline_of(helper.make_node("BatchNormalization", ["x"], ["y", "mean", "var"])).unlisted


def test_a_listed_name_in_another_domain_is_not_listed():
    assert outline_of(helper.make_node("Relu", ["x"], ["y"], domain="my")).unlisted == {
        ("my", "Relu")
    }


def test_no_cut_of_a_model_reads_past_its_end():
    content = model([helper.make_node("Relu", ["x"], ["y"])], [1])
    readable = [read_outline(content[:size]).readable for size in range(len(content) + 1)]
    assert readable[-1]
    assert sum(readable) <= 5  # only between the model's own fields


@pytest.mark.parametrize("size", [1, 4096, 2**18, 2**18 + 4097])
def test_a_digest_tells_every_change(size, tmp_path):
    zeros = bytes(size)
    flipped = [zeros[:at] + b"\1" + zeros[at + 1 :] for at in {0, size // 2, size - 1}]
    contents = [zeros, zeros, zeros + b"\0", zeros[1:], *flipped]
    for number, content in enumerate(contents):
        (tmp_path / str(number)).write_bytes(content)
    digests = Reading(str(tmp_path / str(n)) for n in range(len(contents) + 1)).finish()
    assert (digests[0], digests[-1]) == (digests[1], None)
    assert len(set(digests)) == len(contents)
