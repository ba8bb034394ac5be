"""An IOBinding whose copies to the GPU count as its session's."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy
import onnxruntime

from ortrocm.runtime.arena import input_size, shape_size

_NOTHING = numpy.zeros((0,) * 9, numpy.int16)  # no model takes it for a real input


class IOBinding(onnxruntime.IOBinding):  # type: ignore[misc]
    def __init__(self, session: Any, charged: Callable[..., None]) -> None:
        super().__init__(session)
        self._charged = charged
        self._input_sizes: dict[str, int] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self._bind(super().bind_cpu_input, name, arr_on_cpu)
        self._input_sizes[name] = input_size([arr_on_cpu])

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self._bind(super().bind_ortvalue_input, name, ortvalue)
        self._input_sizes[name] = input_size([ortvalue])

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        arguments = (name, device_type, device_id, element_type, shape, buffer_ptr)
        self._bind(super().bind_input, *arguments)
        self._input_sizes[name] = shape_size(shape)

    def clear_binding_inputs(self) -> None:
        super().clear_binding_inputs()
        self._input_sizes.clear()

    def _bind(self, call: Callable[..., None], name: str, *arguments: Any) -> None:
        # ONNX Runtime gives a new name its slot before the copy, and makes the slot after it. If
        # the copy fails, the next bind writes out of bounds. An empty tensor makes the slot first.
        if name not in self._input_sizes:
            with contextlib.suppress(Exception):  # the real bind says what is wrong
                self._charged(self._iobinding.bind_input, name, _NOTHING)
        self._charged(call, name, *arguments)


def bound_input_size(binding: Any) -> int:
    if isinstance(binding, IOBinding):
        return sum(binding._input_sizes.values())
    return input_size(getattr(binding, "_numpy_obj_references", {}).values())
