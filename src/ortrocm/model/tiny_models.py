"""One-node models, written as protobuf so that they need no onnx package."""


def relu() -> bytes:
    """y = Relu(x) for float x[n]."""
    return _model(b"Relu", inputs=1, axes=b"n")


def relu_of_rows() -> bytes:
    """y = Relu(x) for float x[n, w]."""
    return _model(b"Relu", inputs=1, axes=b"nw")


def square() -> bytes:
    """y = MatMul(x, x) for float x[n, n]."""
    return _model(b"MatMul", inputs=2, axes=b"nn")


def _model(operator: bytes, inputs: int, axes: bytes) -> bytes:
    shape = _field(2, *(_field(1, _field(2, bytes([letter]))) for letter in axes))
    floats = _field(2, _field(1, _integer(1, 1), shape))
    node = _field(1, *[_field(1, b"x")] * inputs, _field(2, b"y"), _field(4, operator))
    x, y = _field(11, _field(1, b"x"), floats), _field(12, _field(1, b"y"), floats)
    graph = _field(7, node, _field(2, operator), x, y)
    return _integer(1, 8) + graph + _field(8, _integer(2, 14))


def _field(number: int, *parts: bytes) -> bytes:
    return bytes([number << 3 | 2, sum(map(len, parts))]) + b"".join(parts)


def _integer(number: int, value: int) -> bytes:
    return bytes([number << 3, value])
