"""Works out from a model's graph how far a correct GPU's answers may be from the CPU's.

Two correct machines round differently. That moves most outputs a little. But behind a jump, which
is a discontinuous operator such as ArgMax, it can move them by any amount.
"""

import enum
import functools
import graphlib
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from ortrocm.model.graph import Graph, Node, Tensor
from ortrocm.model.operators import RANDOM

PRECISIONS = ("fp32", "fp16", "bf16", "int8")  # From the finest to the coarsest.

# By TensorProto.DataType. The types that are in neither table are floats of 8 bits or fewer.
_PRECISION_OF = {1: "fp32", 11: "fp32", 14: "fp32", 15: "fp32", 10: "fp16", 16: "bf16"}
_WHOLE_TYPES = frozenset((2, 3, 4, 5, 6, 7, 8, 9, 12, 13))
_WIDE_WHOLE_TYPES = frozenset((6, 7, 8, 9))  # Narrower integers are mostly quantised numbers.

_STANDARD_DOMAINS = ("", "com.microsoft")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_JUMPS = _names("""
    ArgMax ArgMin BitCast Ceil Equal Floor Greater GreaterOrEqual Hardmax IsInf IsNaN Less
    LessOrEqual Mod NonZero OneHot Round Shrink Sign ThresholdedRelu TopK Unique
""")
# These compute before they jump, so even the very same input may take them different ways.
_INNER_JUMPS = _names("""
    BeamSearch CastLike GreedySearch MoE NonMaxSuppression QMoE Range WhisperBeamSearch
""")
# Given whole numbers, these give whole numbers, which every machine computes alike.
_KEEP_WHOLE = (_JUMPS | _INNER_JUMPS) | _names("""
    Abs Add And BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Clip Compress Concat
    Constant ConstantOfShape ConvInteger CumSum Expand Flatten Gather GatherElements GatherND
    Identity MatMulInteger Max Min Mul Neg Not Or Pad ReduceMax ReduceMin ReduceSum Relu Reshape
    ScatterElements ScatterND Slice Split Squeeze Sub Sum Tile Transpose Trilu Unsqueeze Where Xor
""")
# Each machine rounds these to exactly 1 from another point on, and the next keep such ties.
_SATURATE = _names("Sigmoid Tanh")
_KEEP_SCORES = _names("""
    Concat Flatten Gather Identity ReduceMax Reshape Slice Split Squeeze Transpose Unsqueeze
""")


class Mark(enum.Flag):
    """What a value depends on."""

    NOTHING = 0
    DATA = enum.auto()  # The values of the feed, and not only its shapes.
    FRACTION = enum.auto()  # Numbers that need not be whole.
    ROUNDING = enum.auto()  # Arithmetic on such numbers.
    JUMP = enum.auto()
    CHANCE = enum.auto()


@dataclass
class Sensitivity:
    precision: str  # The coarsest in which any part of the model is computed.
    marks: dict[str, Mark] = field(default_factory=dict)  # Of each value, by name.
    operators: set[str] = field(default_factory=set)
    # The main graph's nodes at which a jump first follows rounding, by index.
    jumps: list[int] = field(default_factory=list)
    ranks_saturated_scores: bool = False


def trace(graph: Graph, precision: str = "fp32", *, exact_feed: bool = False) -> Sensitivity:
    """`precision` is the one that the provider was asked for.

    With `exact_feed`, a jump that is taken on the feed or a weight itself must go the same way
    everywhere.
    """
    tracer = _Tracer(graph, precision, exact_feed and precision == "fp32")
    tracer.graph(graph, Mark.NOTHING)
    return tracer.found


def reads(node: Node) -> Iterator[str]:
    """The names of the values that a node needs, those that its subgraphs use included."""
    yield from filter(None, node.inputs)
    for subgraph in node.subgraphs:
        yield from (name for inner in subgraph.nodes for name in reads(inner))
        yield from (output.name for output in subgraph.outputs)


def in_order(nodes: list[Node]) -> list[int]:
    """The nodes' indices, each after those that it needs. A file that is sorted keeps its order."""
    maker = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    needs = {i: [maker[n] for n in reads(node) if n in maker] for i, node in enumerate(nodes)}
    if all(needed < index for index in needs for needed in needs[index]):
        return list(needs)
    return list(graphlib.TopologicalSorter(needs).static_order())


def _joined(marks: Iterable[Mark]) -> Mark:
    return functools.reduce(operator.or_, marks, Mark.NOTHING)


class _Tracer:
    def __init__(self, model: Graph, precision: str, exact_feed: bool) -> None:
        self.found = Sensitivity(precision)
        self._model, self._exact_feed = model, exact_feed
        self._saturated: set[str] = set()  # The values that may hold saturated scores.

    def graph(self, graph: Graph, inherited: Mark) -> Mark:
        """Marks each value in the graph, and returns what its outputs depend on."""
        marks, is_main = self.found.marks, graph is self._model
        for value in graph.inputs:
            marks[value.name] = inherited | Mark.DATA | self._of_type(value.element_type)
            if not is_main and Mark.FRACTION in marks[value.name]:
                marks[value.name] |= Mark.ROUNDING  # A loop's last turn has computed it.
        marks.update((name, self._constant(each)) for name, each in graph.initializers.items())
        for index in in_order(graph.nodes):
            node = graph.nodes[index]
            before = _joined(marks.get(name, Mark.NOTHING) for name in node.inputs)
            mark = self._node(node, before)
            self._follow_scores(node)
            if is_main and _jumps(node) and Mark.DATA | Mark.ROUNDING in before:
                self.found.jumps.append(index)
            marks.update((name, mark) for name in node.outputs if name)
        return _joined(marks.get(value.name, Mark.NOTHING) for value in graph.outputs)

    def _node(self, node: Node, mark: Mark) -> Mark:
        kind = node.op_type
        self.found.operators.add(kind)
        if "quantize" in kind.lower() or kind.startswith(("QLinear", "QGemm", "MatMulNBits")):
            self._meet("int8")
        if kind == "Cast":
            self._of_type(node.attributes.get("to", 1))
        mark |= _joined([self.graph(subgraph, mark) for subgraph in node.subgraphs])
        mark |= _joined(map(self._constant, node.attributes.values()))

        if node.domain not in _STANDARD_DOMAINS or (node.domain, kind) in self._model.functions:
            return mark | Mark.JUMP  # Nothing is known here of how smooth it is.
        if kind in RANDOM or (kind == "Dropout" and any(node.inputs[2:])):
            return mark | Mark.CHANCE
        if kind == "Constant":
            return mark
        if kind in ("Shape", "Size"):
            return mark & (Mark.JUMP | Mark.CHANCE)
        if _jumps(node):
            return mark | Mark.JUMP if Mark.DATA | Mark.ROUNDING in mark else mark
        if Mark.FRACTION in mark or (Mark.DATA in mark and kind not in _KEEP_WHOLE):
            mark |= Mark.FRACTION | Mark.ROUNDING
        inner_jump = kind in _INNER_JUMPS and Mark.DATA | Mark.ROUNDING in mark
        return mark | Mark.JUMP if inner_jump else mark

    def _follow_scores(self, node: Node) -> None:
        reads_scores = not self._saturated.isdisjoint(node.inputs)
        if node.op_type in _SATURATE or (reads_scores and node.op_type in _KEEP_SCORES):
            self._saturated.update(filter(None, node.outputs))
        elif reads_scores and node.op_type in ("ArgMax", "ArgMin", "TopK"):
            self.found.ranks_saturated_scores = True

    def _constant(self, value: object) -> Mark:
        if isinstance(value, float):
            return Mark.NOTHING if value.is_integer() else Mark.FRACTION
        if not isinstance(value, Tensor):
            return Mark.NOTHING
        mark, numbers = self._of_type(value.element_type), value.values
        is_whole = numbers is not None and numbers.size == 1 and float(numbers.item()).is_integer()
        return Mark.NOTHING if is_whole else mark

    def _of_type(self, element_type: int) -> Mark:
        if element_type in _WIDE_WHOLE_TYPES:
            return Mark.NOTHING
        if element_type and element_type not in _WHOLE_TYPES:
            self._meet(_PRECISION_OF.get(element_type, "int8"))
        return Mark.FRACTION if self._exact_feed else Mark.FRACTION | Mark.ROUNDING

    def _meet(self, precision: str) -> None:
        self.found.precision = max(self.found.precision, precision, key=PRECISIONS.index)


def _jumps(node: Node) -> bool:
    to_whole = node.op_type == "Cast" and node.attributes.get("to") in _WHOLE_TYPES
    return node.domain in _STANDARD_DOMAINS and (to_whole or node.op_type in _JUMPS)
