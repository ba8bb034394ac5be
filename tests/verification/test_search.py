"""The bisections, with a stand-in for the question whether a part fails."""

import math

import numpy as np
import onnx
import pytest

from ortrocm.verification import search
from ortrocm.verification.cases import Case

from .support import graph_of, layers, node, noise, on_cpu


def case_of(model):
    return Case(onnx.load_from_string(model), noise())


def answer(case):
    values = on_cpu(case.model.SerializeToString(), case.feed)
    return dict(zip((output.name for output in case.graph.outputs), values, strict=True))


def operators(case):
    return [each.op_type for each in case.graph.nodes]


@pytest.mark.parametrize("place", [0, 1, 37, 99])
def test_the_node_is_found_in_log2_tries(place):
    case, tried = case_of(layers(100, sinh_at=place)), []

    def fails(part):
        tried.append(answer(part))
        return "Sinh" in operators(part)

    index, beginning = search.first_fault(case, fails)
    assert (index, len(beginning.steps)) == (place, place + 1)
    assert len(tried) <= math.ceil(math.log2(100)) < search.most_tries(case)


def test_a_fault_of_two_nodes_keeps_both_and_only_their_weights():
    case = case_of(layers(20, sinh_at=12))

    def fails(part):
        return "MatMul Sinh" in " ".join(operators(part))

    least = search.smallest(search.first_fault(case, fails)[1], fails, answer)
    assert (operators(least), list(least.graph.initializers)) == (["MatMul", "Sinh"], ["w11"])
    np.testing.assert_allclose(answer(least)["t13"], answer(case.cut(["t13"]))["t13"], rtol=1e-5)


def test_sizes_stay_constants_and_unused_or_unsorted_nodes_do_not_mislead():
    nodes = [
        node("Reshape", ["t", "sizes"], ["y"]),
        node("Cosh", ["x"], ["unused"]),
        node("Shape", ["x"], ["sizes"]),
        node("Relu", ["x"], ["t"]),
    ]

    def fails(part):
        return "Reshape" in operators(part)

    index, beginning = search.first_fault(case_of(graph_of(nodes, noise())), fails)
    least = search.smallest(beginning, fails, answer)
    assert (index, list(least.feed), list(least.graph.initializers)) == (0, ["t"], ["sizes"])
