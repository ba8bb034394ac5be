"""Proves from a model's graph, for all sizes and values at once, which axes may be padded.

A trial would miss whatever depends on the data, such as an outlier that couples the rows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy

from ortrocm.model.graph import DTYPES, Graph, Node, Tensor, Value, read_graph, read_values
from ortrocm.model.protobuf import Buffer
from ortrocm.shapes import rules
from ortrocm.shapes.bounds import ONE, ZERO, ZERO_TO_ONE, DType
from ortrocm.shapes.facts import BINARY, FINITE, Ends, Facts, of_constant
from ortrocm.shapes.symbolic import N, Refused, Symbolic, grows, require, unknown

# The rules were written from the operators' definitions in these versions.
OPSETS = {"": range(7, 24), "com.microsoft": range(1, 2)}
# Each axis, with each mask, takes one pass over the graph.
_MOST_AXES, _MOST_MASKS = 8, 3
_LONGEST_INDEX_TABLE = 2**16


class Input(NamedTuple):
    dtype: DType
    sizes: tuple[int | str, ...]  # An open size goes by the name of its axis.


class Output(NamedTuple):
    sizes: tuple[int | None, ...]  # The sizes that are known before the run.
    growing: tuple[int, ...]  # These axes grow in proportion to the padded one.
    exposed: bool  # A NaN in it may have come from the padding.


@dataclass(frozen=True)
class Axis:
    """An axis that may be padded: `mask` with zeros, and other inputs with their last slice.

    That holds only for a feed whose mask has nothing but 0 and 1, and begins with 1 along the axis.
    """

    name: str
    mask: str | None
    limit: float
    splits: bool  # It may also be run in chunks.
    outputs: dict[str, Output]
    ordinary: bool = False  # The feed's numbers must be of a moderate size, and its masks binary.

    def __str__(self) -> str:
        notes = [f"masked by {self.mask}"] if self.mask else []
        notes += [f"up to {self.limit}"] if self.limit < math.inf else []
        notes += ["also split"] if self.splits else []
        return f"{self.name} ({', '.join(notes)})" if notes else self.name


@dataclass
class Proof:
    inputs: dict[str, Input] = field(default_factory=dict)
    axes: dict[str, Axis] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # The reason for each other open axis.
    obstacle: str | None = None  # Why no axis was tried.

    def __str__(self) -> str:
        if self.obstacle:
            return f"pads nothing: {self.obstacle}"
        padded = f"pads {' and '.join(map(str, self.axes.values())) or 'nothing'}"
        return "; ".join([padded, *(f"not {name}: {why}" for name, why in self.refusals.items())])


class _Stopped(Refused):
    def __init__(self, reason: str, progress: int) -> None:
        super().__init__(reason)
        self.progress = progress


def prove(
    model: Buffer, *, half: bool = False, declared: Mapping[str, Sequence[Any]] | None = None
) -> Proof:
    """`half` says that floats are compiled as fp16.

    `declared` has the inputs' shapes as the session reports them, since its options can fix a size.
    """
    try:
        graph = read_graph(model)
        # A feed that overrides an initializer has other names than these, and so is never padded.
        fed = [value for value in graph.inputs if value.name not in graph.initializers]
        inputs = {value.name: _input(value, (declared or {}).get(value.name)) for value in fed}
        names = [size for one in inputs.values() for size in one.sizes if isinstance(size, str)]
        names = list(dict.fromkeys(names))
        require(names, "its inputs have no open axis")
        require(len(names) <= _MOST_AXES, f"its inputs have more than {_MOST_AXES} open axes")
        prover = _Prover(model, graph, inputs, half)
    except (Refused, ValueError) as reason:
        return Proof(obstacle=str(reason))
    proof = Proof(inputs)
    for name in names:
        try:
            proof.axes[name] = prover.prove(name, {axis.mask for axis in proof.axes.values()})
        except Refused as reason:
            proof.refusals[name] = str(reason)
    return proof


def is_named_mask(name: str) -> bool:
    return "mask" in name.lower()


def _input(value: Value, declared: Sequence[Any] | None) -> Input:
    if value.shape is None or value.element_type not in DTYPES:
        raise Refused(f"the input {value.name} is not a tensor of numbers with a known rank")
    sizes: list[int | str] = []
    for place, (size, fixed) in enumerate(zip(value.shape, declared or value.shape, strict=True)):
        if isinstance(fixed, int) and fixed >= 0:
            sizes.append(fixed)
        else:  # Paddle's exporter calls every open size "?".
            is_named = isinstance(size, str) and size != "?"
            sizes.append(str(size) if is_named else f"{value.name}[{place}]")
    return Input(DTYPES[value.element_type], tuple(sizes))


class _Prover:
    def __init__(self, model: Buffer, graph: Graph, inputs: dict[str, Input], half: bool) -> None:
        self._model, self._graph, self._inputs, self._half = model, graph, inputs, half
        self._constants = {name: self._constant(t) for name, t in graph.initializers.items()}
        self._nodes = []
        for node in graph.nodes:
            if (node.domain, node.op_type) == ("", "Constant") and len(node.outputs) == 1:
                self._constants[node.outputs[0]] = self._constant_node(node)
            else:
                self._nodes.append(node)
        names = [*graph.initializers, *inputs, *(n for x in graph.nodes for n in x.outputs if n)]
        require(len(names) == len(set(names)), "two of its tensors have the same name")

    def prove(self, axis: str, taken: set[str | None]) -> Axis:
        """Tries with no mask, and then with each input that could be one.

        A mask serves one axis only: the zeros that pad it along one would begin it along another.
        """
        masks = [n for n, x in self._inputs.items() if x.sizes.count(axis) == 1 and n not in taken]
        named = [name for name in masks if is_named_mask(name)]
        masks = named or [name for name in masks if self._inputs[name].dtype.kind != "f"]
        stops = []
        for mask in (None, *masks[:_MOST_MASKS]):
            try:
                return self._attempt(axis, mask)
            except _Stopped as stop:
                stops.append(stop)
        raise max(stops, key=lambda stop: stop.progress)

    def _attempt(self, axis: str, mask: str | None) -> Axis:
        conditions = rules.Conditions()
        known = {**self._constants, **self._input_facts(axis, mask)}
        for progress, node in enumerate(self._nodes):
            try:
                known.update(self._apply(node, known, conditions))
            except Exception as error:  # A rule that cannot cope with its node has proved nothing.
                reason = error if isinstance(error, Refused) else "it has a form that is not known"
                where = f"{_operator(node)} {node.name!r}" if node.name else _operator(node)
                raise _Stopped(f"at {where}, {reason}", progress) from error
        try:
            for value in (*self._graph.value_info, *self._graph.outputs):
                _require_declared_open(value, known.get(value.name))
            outputs = {x.name: _output(x.name, known.get(x.name)) for x in self._graph.outputs}
        except Refused as reason:
            raise _Stopped(str(reason), len(self._nodes)) from None
        splits = conditions.splits and not mask
        splits &= all(len(output.growing) == 1 for output in outputs.values())
        splits &= all(one.sizes.count(axis) <= 1 for one in self._inputs.values())
        return Axis(axis, mask, conditions.limit, splits, outputs, conditions.ordinary)

    def _input_facts(self, axis: str, mask: str | None) -> dict[str, Facts]:
        symbols, facts = {axis: N}, {}
        for name, (dtype, sizes) in self._inputs.items():
            shape = [s if isinstance(s, int) else symbols.setdefault(s, unknown()) for s in sizes]
            is_binary = is_named_mask(name) or name == mask or dtype.kind == "b"
            facts[name] = Facts(tuple(shape), dtype, numbers=BINARY if is_binary else FINITE)
            if name == mask:
                ends = {sizes.index(axis): Ends(ONE, ZERO)}
                facts[name] = replace(facts[name], bounds=ZERO_TO_ONE, ends=ends, novel=True)
        return facts

    def _apply(
        self, node: Node, known: Mapping[str, Facts | None], conditions: rules.Conditions
    ) -> dict[str, Facts | None]:
        opsets, functions = self._graph.opsets, self._graph.functions
        require(_operator(node) in rules.RULES, "the proof has no rule for it")
        require((node.domain, node.op_type) not in functions, "the model defines it itself")
        opset = opsets.get(node.domain, 0)
        require(opset in OPSETS.get(node.domain, ()), f"the proof does not know opset {opset}")
        for name in filter(None, node.inputs):
            require(name in known, "the graph is not in order")
            require(known[name], f"the proof does not know the type of {name}")
        step = rules.Step(
            _operator(node), node.attributes, len(node.outputs), opset, self._half, conditions
        )
        results = rules.apply(step, [known[name] if name else None for name in node.inputs])
        made = {name: one for name, one in zip(node.outputs, results, strict=False) if name}
        all_known = len(node.outputs) <= len(results) and all(made.values())
        require(all_known, "it has an output that the proof does not know")
        return made

    def _constant_node(self, node: Node) -> Facts | None:
        match list(node.attributes.items()):
            case [("value", Tensor() as tensor)]:
                return self._constant(tensor)
            case [("value_int" | "value_ints", value)]:
                return of_constant(numpy.array(value, "int64"), half=self._half)
            case [("value_float" | "value_floats", value)]:
                return of_constant(numpy.array(value, "float32"), half=self._half)
        return None

    def _constant(self, tensor: Tensor) -> Facts | None:
        if (dtype := DTYPES.get(tensor.element_type)) is None:
            return None
        values = tensor.values
        # A long table of positions is read too, to show that its entries are valid indices.
        if values is None and dtype == "int64" and math.prod(tensor.shape) <= _LONGEST_INDEX_TABLE:
            values = read_values(self._model, tensor)
        return (
            Facts(tensor.shape, dtype) if values is None else of_constant(values, half=self._half)
        )


def _operator(node: Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def _require_declared_open(value: Value, facts: Facts | None) -> None:
    """ONNX Runtime folds a declared size into the graph, even one that is out of date."""
    for declared, size in zip(value.shape or (), facts.shape if facts else (), strict=False):
        if isinstance(declared, int) and declared >= 0 and grows(size):
            raise Refused(f"the model declares {value.name} with the fixed size {declared}")


def _output(name: str, facts: Facts | None) -> Output:
    if facts is None:
        raise Refused(f"the proof does not know the output {name}")
    require(not facts.holds_n, f"the output {name} holds the size")
    scattered = any(isinstance(s, Symbolic) and grows(s) and s.outer != 1 for s in facts.shape)
    require(not scattered, f"the padding is scattered through the output {name}")
    sizes = tuple(size if isinstance(size, int) else None for size in facts.shape)
    return Output(sizes, tuple(facts.growing), facts.exposed)
