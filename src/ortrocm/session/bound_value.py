"""One input or output of an IOBinding, remembered so that it can be bound again."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy

from ortrocm.hardware import hip
from ortrocm.loading.runs import Shape, shape_of
from ortrocm.ort import private
from ortrocm.providers.plugin_memory import on_amd

_HOST = private.NativeDevice(private.NativeDevice.cpu(), private.NativeDevice.default_memory(), 0)
_DTYPES = {"float": "float32", "double": "float64", "bool": "bool_"}


@dataclass
class BoundValue:
    """A call of a native bind method. After the name, its arguments are one of:

    an array; an OrtValue; a device, an element type, a shape and a pointer; a device alone.
    """

    method: str
    arguments: tuple[Any, ...]
    shape: Shape
    upload: tuple[int, int] = (0, 0)  # where on the GPU ONNX Runtime has copied it, and the size
    buffer: Any = None  # that the pointer points into

    @classmethod
    def of(cls, method: str, *arguments: Any) -> "BoundValue":
        if isinstance(arguments[0], private.NativeDevice):
            arguments = (on_amd(arguments[0]), *arguments[1:])
        if arguments[2:]:
            arguments = (*arguments[:2], copy.copy(arguments[2]), *arguments[3:])
        else:
            arguments = tuple(map(_as_it_is_now, arguments))
        shape = tuple(arguments[2]) if arguments[1:] else shape_of(arguments[0])
        return cls(method, arguments, shape)

    @property
    def device_alone(self) -> int | None:
        """The device's type, for an output that a run is to allocate."""
        first = self.arguments[0]
        alone = isinstance(first, private.NativeDevice) and len(self.arguments) == 1
        return int(first.device_type()) if alone else None

    @property
    def is_on_the_host(self) -> bool:
        value = self._value
        if isinstance(value, private.NativeDevice):
            return bool(value.device_type() == private.NativeDevice.cpu())
        if isinstance(value, numpy.ndarray):
            return True
        return bool(self._is_tensor and value.device_name().lower() == "cpu")

    def addresses(self) -> range:
        """Of the caller's memory that a run reads or writes through it."""
        if self.upload[1] or self.device_alone is not None:
            return range(0)
        if isinstance(self._value, numpy.ndarray):
            start = self._value.ctypes.data
        elif self.arguments[1:]:
            start = self.arguments[3]
        elif self._is_tensor:
            start = self._value.data_ptr()
        else:
            return range(0)
        return range(start, start + _width(self._element_type) * math.prod(self.shape))

    def downloaded(self) -> "BoundValue":
        """What was copied at the time of binding. The caller's memory may have changed since."""
        buffer = numpy.empty(self.upload[1], numpy.uint8)
        hip.library().copy_to_host(buffer.ctypes.data, *self.upload)
        arguments = (_HOST, self._element_type, list(self.shape), buffer.ctypes.data)
        return BoundValue("bind_input", arguments, self.shape, buffer=buffer)

    @property
    def _value(self) -> Any:
        return private.native_value(self.arguments[0])

    @property
    def _is_tensor(self) -> bool:
        return bool(self._value.has_value() and self._value.is_tensor())

    @property
    def _element_type(self) -> Any:
        """A numpy type, or ONNX's number for a type."""
        if self.arguments[1:]:
            return self.arguments[1]
        if isinstance(self._value, numpy.ndarray):
            return self._value.dtype
        name = self._value.data_type().removeprefix("tensor(").removesuffix(")")
        name = _DTYPES.get(name, name)
        # Once ml_dtypes is imported numpy knows further names, which ONNX Runtime does not take.
        return numpy.dtype(name) if hasattr(numpy, name) else self._value.element_type()


def _as_it_is_now(argument: Any) -> Any:
    """Stock reads its arguments at once, so what the caller does to them later has no effect."""
    if isinstance(argument, numpy.ndarray):
        return argument.view() if argument.flags.c_contiguous else argument.copy()
    if isinstance(argument, private.NativeValue):
        # What get_outputs() returns is a reference to a binding's slot, which changes with it.
        values = private.NativeValues()
        values.push_back(argument)
        return values[0]
    return copy.deepcopy(argument) if isinstance(argument, list) else argument


def _width(element_type: Any) -> int:
    """At least the bytes of one element."""
    if not isinstance(element_type, int):
        return int(numpy.dtype(element_type).itemsize)
    # TensorProto.DataType in onnx.proto. The others take two bytes or fewer.
    return {1: 4, 6: 4, 12: 4, 7: 8, 11: 8, 13: 8, 14: 8, 15: 16}.get(element_type, 2)
