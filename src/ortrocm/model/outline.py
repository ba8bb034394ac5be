"""Reads the little that every session must know of its model, skipping over the weights.

The onnx package would copy them all, and is no dependency. Field numbers are from onnx.proto.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ortrocm._native import delimited_fields
from ortrocm.model.operators import RANDOM, STATELESS
from ortrocm.model.protobuf import Buffer, text, varint

# For each kind of message, the fields that are read or can lead to one, and their kinds.
_CHILDREN = {
    "model": {7: "graph", 14: "metadata", 25: "function"},
    "graph": {1: "node", 5: "initializer", 11: "input", 15: "sparse"},
    "function": {1: "own", 7: "node", 10: "own", 11: "attribute"},
    "node": {1: "own", 2: "own", 4: "own", 5: "attribute", 7: "own"},
    "attribute": {1: "own", 5: "tensor", 6: "subgraph", 10: "tensor", 11: "subgraph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external"},
    "initializer": {8: "own", 13: "external"},
    "external": {1: "own", 2: "own"},
    "metadata": {1: "own"},
    "input": {},
}
_CHILDREN["subgraph"] = _CHILDREN["graph"]
_WANTED = {kind: sum(1 << number for number in numbers) for kind, numbers in _CHILDREN.items()}
_ALL = 2**64 - 1


@dataclass
class Outline:
    readable: bool = True  # False for ONNX Runtime's own format, and for a damaged file
    has_subgraphs: bool = False  # If, Loop, Scan and the like
    has_tuning_results: bool = False
    has_generator: bool = False  # of random numbers
    operators: set[str] = field(default_factory=set)
    # Those that are neither known to be stateless nor functions of the model: domain and name.
    unlisted: set[tuple[str, str]] = field(default_factory=set)
    external_files: set[str] = field(default_factory=set)
    initializers: list[str] = field(default_factory=list)
    # Of every graph, with 0 for an open dimension.
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)


def read_outline(model: Buffer) -> Outline:
    if model[4:8] == b"ORTM":  # a flatbuffer, in which a name follows its length as plain text
        names = (len(name).to_bytes(4, "little") + name.encode() for name in (*RANDOM, "seed"))
        draws = re.search(b"|".join(map(re.escape, names)), model)
        return Outline(readable=False, has_generator=bool(draws))
    outline, functions = Outline(), set()
    pending = [("model", 0, len(model))]
    try:
        while pending:
            kind, start, end = pending.pop()
            children = _CHILDREN[kind]
            own: dict[int, list[bytes]] = {}
            for number, a, b in delimited_fields(model, start, end, _WANTED[kind]):
                if children[number] == "own":
                    own.setdefault(number, []).append(bytes(model[a:b]))
                else:
                    pending.append((children[number], a, b))
            if kind == "node":
                _add_node(outline, own)
            elif kind == "attribute":
                outline.has_generator |= _last(own, 1) == "seed"
            elif kind == "initializer":
                outline.initializers.append(_last(own, 8))
            elif kind == "input":
                outline.inputs.update(_named_shape(model, start, end))
            elif kind == "function":
                functions.add((_last(own, 10), _last(own, 1)))
            elif kind == "external" and _last(own, 1) == "location":
                outline.external_files.add(_last(own, 2))
            outline.has_tuning_results |= kind == "metadata" and _last(own, 1) == "tuning_results"
            outline.has_subgraphs |= kind == "subgraph"
    except (LookupError, ValueError):
        return Outline(readable=False)  # ONNX Runtime will say what is wrong
    outline.unlisted -= functions
    return outline


def _add_node(outline: Outline, own: dict[int, list[bytes]]) -> None:
    domain, name = _last(own, 7), _last(own, 4)
    outline.operators.add(name)
    # Dropout draws numbers if its third input says that it is training. BatchNormalization then has
    # more outputs, and ONNX Runtime updates its statistics in place (cpu/nn/batch_norm.cc).
    outline.has_generator |= name in RANDOM or (name == "Dropout" and any(own.get(1, [])[2:]))
    trains = name == "BatchNormalization" and any(own.get(2, [])[1:])
    if trains or (domain, name) not in STATELESS:
        outline.unlisted.add((domain, name))


def _last(own: dict[int, list[bytes]], number: int) -> str:
    return text(own[number][-1]) if number in own else ""


def graph_fields(model: memoryview) -> Iterator[tuple[int, memoryview]]:
    """All bytes of a readable model but its graph's size: by the graph's field, and else as 0."""
    position = 0
    for number, start, end in _fields(model, 0, len(model)):
        if number == 7:
            yield 0, model[position : start - max(1, math.ceil((end - start).bit_length() / 7))]
            position = start
            for inner, _, field_end in _fields(model, start, end):
                yield inner, model[position:field_end]
                position = field_end
    yield 0, model[position:]


def _named_shape(model: Buffer, start: int, end: int) -> dict[str, tuple[int, ...]]:
    spans = [(start, end)]
    for wanted in (2, 1, 2, 1):  # type, tensor_type, shape, dim
        spans = [(a, b) for span in spans for n, a, b in _fields(model, *span) if n == wanted]
    shape = tuple(varint(model, a + 1)[0] if model[a:b][:1] == b"\x08" else 0 for a, b in spans)
    return {text(model[a:b]): shape for n, a, b in _fields(model, start, end) if n == 1}


def _fields(model: Buffer, start: int, end: int) -> list[tuple[int, int, int]]:
    return delimited_fields(model, start, end, _ALL)
