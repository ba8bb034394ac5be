"""Reads the whole graph of an ONNX model, but not its large weights.

The onnx package would copy them all, and is no dependency. Field numbers are from onnx.proto.
Nothing that is returned refers to the model's bytes, so a mapped file may be closed afterwards.
"""

import math
import mmap
from dataclasses import dataclass, field, replace
from typing import Any

import numpy

from ortrocm.model.protobuf import Buffer, Message

SMALL = 1024  # The values of a tensor with more elements than this are read only on request.

# TensorProto.DataType, for the types that NumPy has.
DTYPES: dict[int, "numpy.dtype[Any]"] = {
    number: numpy.dtype(name)
    for number, name in {
        1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64",
        9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64",
    }.items()
}  # fmt: skip


@dataclass(frozen=True)
class Value:
    """A value of a graph, as the model declares it."""

    name: str
    element_type: int  # A TensorProto.DataType, or 0 if it is not declared as a tensor.
    # A size is a number, a name, or None if it has neither. An unknown rank gives no shape.
    shape: tuple[int | str | None, ...] | None


@dataclass(frozen=True, eq=False)
class Tensor:
    """An initializer, or the value of an attribute."""

    name: str
    element_type: int
    shape: tuple[int, ...]
    # None if it is large, sparse, in another file, or of a type that NumPy lacks.
    values: "numpy.ndarray[Any, Any] | None" = None
    spans: tuple[tuple[int, int], ...] = ()  # Where its message lies in the model's bytes.


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    domain: str  # ONNX's own is always "", never "ai.onnx".
    op_type: str
    inputs: tuple[str, ...]  # An optional one that is left out is "".
    outputs: tuple[str, ...]
    # Each is an int, float, str, Tensor or Graph, or a list of them. Any other kind is None.
    attributes: dict[str, Any]

    @property
    def subgraphs(self) -> list["Graph"]:
        values = self.attributes.values()
        items = (item for v in values for item in (v if isinstance(v, list) else [v]))
        return [item for item in items if isinstance(item, Graph)]


@dataclass(frozen=True, eq=False)
class Graph:
    nodes: list[Node]  # In the file's order, which ONNX Runtime does not require to be sorted.
    inputs: list[Value]  # An initializer that is also listed here may be overridden by a feed.
    outputs: list[Value]
    initializers: dict[str, Tensor]
    value_info: list[Value]  # What is declared of the values in between.
    # The rest belongs to the model, and is empty in a subgraph.
    ir_version: int = 0
    opsets: dict[str, int] = field(default_factory=dict)  # The version of each domain.
    functions: frozenset[tuple[str, str]] = frozenset()  # The domain and name of each.


def read_graph(model: Buffer) -> Graph:
    """Raises ValueError for a damaged model, and for one in ONNX Runtime's own format."""
    if model[4:8] == b"ORTM":
        raise ValueError("the model is in ONNX Runtime's own format")
    try:
        message = Message(model, (0, len(model)))
        if 7 not in message:
            raise ValueError("it has no graph")
        return replace(
            _graph(message.message(7)),
            ir_version=message.integer(1),
            opsets={_domain(opset.text(1)): opset.integer(2) for opset in message.messages(8)},
            functions=frozenset((_domain(f.text(10)), f.text(1)) for f in message.messages(25)),
        )
    except (LookupError, ValueError, RecursionError) as error:
        raise ValueError(f"the model cannot be read as ONNX: {error!r}") from error


def read_graph_of(model: str | bytes) -> Graph:
    """Of a model as a session takes it: a path, or the bytes."""
    if isinstance(model, bytes):
        return read_graph(model)
    with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return read_graph(content)


def read_values(model: Buffer, tensor: Tensor) -> "numpy.ndarray[Any, Any] | None":
    """The values of a tensor of any size, from the bytes that its graph was read from."""
    return _values(Message(model, *tensor.spans), tensor)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _graph(message: Message) -> Graph:
    tensors = [_tensor(message.data, span) for span in message.spans.get(5, ())]
    for sparse in message.messages(15):
        values = sparse.message(1)
        tensors.append(Tensor(values.text(8), values.integer(2), tuple(sparse.integers(3))))
    return Graph(
        nodes=[_node(node) for node in message.messages(1)],
        inputs=[_value(value) for value in message.messages(11)],
        outputs=[_value(value) for value in message.messages(12)],
        initializers={tensor.name: tensor for tensor in tensors},
        value_info=[_value(value) for value in message.messages(13)],
    )


def _node(message: Message) -> Node:
    return Node(
        name=message.text(3),
        domain=_domain(message.text(7)),
        op_type=message.text(4),
        inputs=tuple(message.texts(1)),
        outputs=tuple(message.texts(2)),
        attributes={one.text(1): _attribute(one) for one in message.messages(5)},
    )


def _attribute(message: Message) -> Any:
    match message.integer(20):  # AttributeProto.AttributeType
        case 1:
            return (_floats(message, 2) or [0.0])[-1]
        case 2:
            return message.integer(3)
        case 3:
            return message.text(4)
        case 4:
            return _tensor(message.data, *message.spans.get(5, ()))
        case 5:
            return _graph(message.message(6))
        case 6:
            return _floats(message, 7)
        case 7:
            return message.integers(8)
        case 8:
            return message.texts(9)
        case 9:
            return [_tensor(message.data, span) for span in message.spans.get(10, ())]
        case 10:
            return [_graph(graph) for graph in message.messages(11)]
    return None


def _floats(message: Message, number: int) -> list[float]:
    return list(map(float, numpy.frombuffer(b"".join(message.blobs(number)), "<f4")))


def _value(message: Message) -> Value:
    tensor_type = message.message(2).message(1)
    shape = tuple(
        size.integer(1) if 1 in size else size.text(2) or None
        for size in tensor_type.message(2).messages(1)
    )
    return Value(message.text(1), tensor_type.integer(1), shape if 2 in tensor_type else None)


def _tensor(model: Buffer, *spans: tuple[int, int]) -> Tensor:
    message = Message(model, *spans)
    tensor = Tensor(message.text(8), message.integer(2), tuple(message.integers(1)), spans=spans)
    if math.prod(tensor.shape) > SMALL:
        return tensor
    return replace(tensor, values=_values(message, tensor))


def _values(message: Message, tensor: Tensor) -> "numpy.ndarray[Any, Any] | None":
    dtype = DTYPES.get(tensor.element_type)
    is_external = message.integer(14) == 1
    if dtype is None or is_external or not tensor.spans:
        return None
    if 9 in message:  # raw_data
        values = numpy.frombuffer(message.blobs(9)[-1], dtype)
    elif dtype in ("float32", "float64"):
        values = numpy.frombuffer(b"".join(message.blobs(4 if dtype == "float32" else 10)), dtype)
    else:
        number = {"int64": 7, "uint32": 11, "uint64": 11}.get(dtype.name, 5)
        values = numpy.array(message.integers(number), numpy.int64)
        # A float16 is stored as the integer with the same bits.
        values = values.astype("uint16").view(dtype) if dtype == "float16" else values.astype(dtype)
    return values.reshape(tensor.shape)
