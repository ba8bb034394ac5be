"""Reads the little that ortrocm must know of an ONNX model, skipping over its weights.

The onnx package would copy them all, and is no dependency. Field numbers are from onnx.proto.
"""

import math
import mmap
from collections.abc import Iterator
from dataclasses import dataclass, field

Buffer = bytes | mmap.mmap | memoryview

# For each kind of message, the fields that can lead to a tensor or a graph, and their kinds.
_CHILDREN = {
    "model": {7: "graph", 14: "metadata", 25: "function"},
    "graph": {1: "node", 5: "initializer", 11: "input", 15: "sparse"},
    "function": {7: "node"},
    "node": {4: "operator", 5: "attribute"},
    "attribute": {5: "tensor", 10: "tensor", 6: "subgraph", 11: "subgraph", 22: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "external"},
}
_CHILDREN["subgraph"] = _CHILDREN["graph"]
_CHILDREN["attribute"][1] = "attribute name"
_CHILDREN["initializer"] = {**_CHILDREN["tensor"], 8: "name"}
_VARINT, _FIXED_SIZES, _BYTES = 0, {1: 8, 5: 4}, 2


@dataclass
class Outline:
    readable: bool = True  # False for ONNX Runtime's own format, and for a damaged file
    has_subgraphs: bool = False  # If, Loop, Scan and the like
    has_tuning_results: bool = False
    # A kernel with a seed has a random number generator of its own, and Multinomial always does.
    has_generator: bool = False
    operators: set[str] = field(default_factory=set)
    external_files: set[str] = field(default_factory=set)
    initializers: list[str] = field(default_factory=list)
    # Of every graph, with 0 for an open dimension.
    inputs: dict[str, tuple[int, ...]] = field(default_factory=dict)


def read_outline(model: Buffer) -> Outline:
    if model[4:8] == b"ORTM":
        return Outline(readable=False)
    outline = Outline()
    pending = [("model", 0, len(model))]
    try:
        while pending:
            kind, start, end = pending.pop()
            if kind in _CHILDREN:
                outline.has_subgraphs |= kind == "subgraph"
                children = _CHILDREN[kind]
                fields = _fields(model, start, end)
                pending += [
                    (children[number], a, b) for number, a, b in fields if number in children
                ]
            elif kind == "attribute name":
                outline.has_generator |= model[start:end] == b"seed"
            elif kind == "operator":
                outline.has_generator |= model[start:end] == b"Multinomial"
                outline.operators.add(_text(model[start:end]))
            elif kind == "input":
                outline.inputs.update(_named_shape(model, start, end))
            elif kind == "name":
                outline.initializers.append(_text(model[start:end]))
            else:
                pair = {number: (a, b) for number, a, b in _fields(model, start, end)}
                key = model[slice(*pair.get(1, (0, 0)))]
                outline.has_tuning_results |= (kind, key) == ("metadata", b"tuning_results")
                if (kind, key) == ("external", b"location"):
                    outline.external_files.add(_text(model[slice(*pair[2])]))
    except (LookupError, ValueError):
        return Outline(readable=False)  # ONNX Runtime will say what is wrong
    return outline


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
    shape = tuple(_varint(model, a + 1)[0] if model[a:b][:1] == b"\x08" else 0 for a, b in spans)
    return {_text(model[a:b]): shape for n, a, b in _fields(model, start, end) if n == 1}


def _text(data: bytes | memoryview) -> str:
    return bytes(data).decode(errors="surrogateescape")


def _fields(model: Buffer, position: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each length-delimited field of a protobuf message."""
    while position < end:
        key, position = _varint(model, position)
        if key & 7 == _BYTES:
            size, position = _varint(model, position)
            if position + size > end:
                raise ValueError("a field runs past the end of its message")
            yield key >> 3, position, position + size
            position += size
        elif key & 7 == _VARINT:
            position = _varint(model, position)[1]
        else:
            position += _FIXED_SIZES[key & 7]


def _varint(model: Buffer, position: int) -> tuple[int, int]:
    if (value := model[position]) < 128:
        return value, position + 1
    value = 0
    for index in range(10):
        byte = model[position + index]
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, position + index + 1
    raise ValueError("a number is longer than ten bytes")
