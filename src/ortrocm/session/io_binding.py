"""An IOBinding that outlives its native session.

ONNX Runtime's IOBinding is a thin wrapper around a native object, which has a raw pointer to its
session. `Binding` takes that object's place. It remembers what is bound, and binds it again to
whichever model is loaded.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import onnxruntime
from onnxruntime.capi import _pybind_state

from ortrocm.errors import OrtRocmError
from ortrocm.hardware import hip
from ortrocm.session import runs
from ortrocm.session.lifecycle import Lifecycle
from ortrocm.session.loaded_model import LoadedModel

_Device = _pybind_state.OrtDevice
_HOST = _Device(_Device.cpu(), _Device.default_memory(), 0)
_DTYPES = {"float": "float32", "double": "float64"}
_WIDEST_ELEMENT = 8  # bytes, of the types that numpy has no name for here


@dataclass
class _Bound:
    """One call of a native bind method, less the name."""

    method: str
    arguments: tuple[Any, ...]
    shape: runs.Shape
    upload: tuple[int, int] = (0, 0)  # where on the GPU ONNX Runtime has copied it, and the size
    lost: bool = False  # it may have been copied, with no guard to see where to
    buffer: Any = None  # that `arguments` point into

    @property
    def element_type(self) -> Any:
        """A numpy type, or ONNX's number for one that numpy lacks."""
        value = self.arguments[0]
        if len(self.arguments) > 1 or isinstance(value, numpy.ndarray):
            return self.arguments[1] if len(self.arguments) > 1 else value.dtype
        value = getattr(value, "_ortvalue", value)
        name = value.data_type().removeprefix("tensor(").removesuffix(")")
        try:
            return numpy.dtype(_DTYPES.get(name, name))
        except TypeError:
            return value.element_type()

    def addresses(self) -> range:
        """Of the caller's memory that a run reads or writes through it."""
        value = getattr(self.arguments[0], "_ortvalue", self.arguments[0])
        if self.upload[1] or (len(self.arguments) == 1 and not self.shape and _is_device(value)):
            return range(0)
        if isinstance(value, numpy.ndarray):
            start = value.ctypes.data
        elif len(self.arguments) > 1:
            start = self.arguments[3]
        elif value.has_value() and value.is_tensor():
            start = value.data_ptr()
        else:
            return range(0)
        kind = self.element_type
        width = _WIDEST_ELEMENT if isinstance(kind, int) else numpy.dtype(kind).itemsize
        return range(start, start + width * math.prod(self.shape))

    def on_the_host(self) -> "_Bound":
        """What was copied at the time of binding. The caller's memory may have changed since."""
        buffer = numpy.empty(self.upload[1], numpy.uint8)
        hip.library().copy_to_host(buffer.ctypes.data, *self.upload)
        arguments = (_HOST, self.element_type, list(self.shape), buffer.ctypes.data)
        return _Bound("bind_input", arguments, self.shape, buffer=buffer)


def _is_device(value: Any) -> bool:
    return isinstance(value, _Device)


def _bound(method: str, arguments: tuple[Any, ...]) -> _Bound:
    value = arguments[0]
    if isinstance(value, numpy.ndarray) and not value.flags.c_contiguous:
        arguments = (value.copy(),)  # as stock does
    shape = tuple(arguments[2]) if len(arguments) == 4 else runs.shape_of(value)
    return _Bound(method, arguments, shape)


class Binding:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self.lifecycle = lifecycle
        self._model: LoadedModel | None = None
        self._native: Any = None
        self._lock = threading.RLock()  # the last lease on a model may be another thread's
        self._inputs: dict[str, _Bound] = {}
        self._outputs: dict[str, _Bound] = {}
        # Outputs that were bound to a device alone, and that a run has since allocated.
        self._filled: set[str] = set()

    def bind_input(self, name: str, *arguments: Any) -> None:
        self.lifecycle.call(self._bind_input, name, _bound("bind_input", arguments))

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        self.lifecycle.call(self._bind_input, name, _bound("bind_ortvalue_input", (value,)))

    def bind_output(self, name: str, *arguments: Any) -> None:
        self.lifecycle.call(self._bind_output, name, _bound("bind_output", arguments))

    def bind_ortvalue_output(self, name: str, value: Any) -> None:
        self.lifecycle.call(self._bind_output, name, _bound("bind_ortvalue_output", (value,)))

    def clear_binding_inputs(self) -> None:
        self.lifecycle.call(self._clear, "clear_binding_inputs", self._inputs)

    def clear_binding_outputs(self) -> None:
        self.lifecycle.call(self._clear, "clear_binding_outputs", self._outputs)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """The methods that change nothing, such as get_outputs."""
        if method.startswith("_") or not hasattr(_pybind_state.SessionIOBinding, method):
            raise AttributeError(method)
        return functools.partial(
            self.lifecycle.call,
            lambda model, alone, *arguments: getattr(self.native_on(model, alone), method)(
                *arguments
            ),
        )

    def run(self, model: LoadedModel, alone: bool, run_options: Any) -> None:
        native = self.native_on(model, alone)
        if lost := [
            name for name, bound in self._inputs.items() if bound.lost and not bound.method
        ]:
            raise OrtRocmError(
                f"The model was loaded again, and with ORTROCM_GUARD=0 the inputs {lost} that were "
                "copied to the GPU cannot be carried over. Bind them again."
            )
        places = (
            b.arguments[0].device_type() if _is_device(b.arguments[0]) else -1
            for b in self._outputs.values()
        )
        variant = hash(
            (*places, len(self._filled), *(bool(b.upload[1]) for b in self._inputs.values()))
        )
        shapes = [bound.shape for bound in self._inputs.values()]
        try:
            function = model.stock._sess.run_with_iobinding
            runs.run(model, alone, function, (native,), run_options, variant, shapes)
        except Exception as error:
            mark_repeatable(error, self._can_repeat())
            raise
        self._filled.update(
            n
            for n, b in self._outputs.items()
            if len(b.arguments) == 1 and _is_device(b.arguments[0])
        )

    def native_on(self, model: LoadedModel, alone: bool) -> Any:
        """The native binding for this model, on which the caller holds a lease."""
        if self._model is model:
            return self._native
        if self._model:
            self.leave(self._model)
        native = _pybind_state.SessionIOBinding(model.stock._sess)
        uploads = {
            name: _copy_in(model, alone, native, name, bound)
            for name, bound in self._inputs.items()
            if bound.method
        }
        for name, bound in self._outputs.items():
            getattr(native, bound.method)(name, *bound.arguments)
        for name, upload in uploads.items():
            self._inputs[name].upload = upload
        with self._lock:
            self._model, self._native = model, native
            model.dependants.add(self)
        return native

    def leave(self, model: LoadedModel) -> None:
        """Saves what only the native binding has. None of this touches the native session."""
        with self._lock:
            if self._model is not model:
                return
            if self.lifecycle.is_usable():
                self._save()
            else:
                self._inputs, self._outputs = {}, {}
            self._native.clear_binding_inputs()  # an output that the caller holds keeps `_native`
            self._model = self._native = None
            self._filled.clear()

    def _save(self) -> None:
        for name, bound in self._inputs.items():
            if bound.upload[1]:
                self._inputs[name] = bound.on_the_host()
            elif bound.lost:
                bound.method = ""
        for name, value in zip(list(self._outputs), self._native.get_outputs(), strict=True):
            if name in self._filled:
                self._outputs[name] = _bound("bind_ortvalue_output", (value,))

    def _bind_input(self, model: LoadedModel, alone: bool, name: str, bound: _Bound) -> None:
        try:
            bound.upload = _copy_in(model, alone, self.native_on(model, alone), name, bound)
        except Exception:
            # ONNX Runtime gives a new name its slot before the copy, and makes the slot after it.
            # The next bind of that name would write out of bounds (IOBinding.cc, up to 1.27).
            if name not in self._inputs:
                self.leave(model)
            raise
        bound.lost = bool(model.account and not model.account.guarded and _is_on_the_host(bound))
        self._inputs[name] = bound

    def _bind_output(self, model: LoadedModel, alone: bool, name: str, bound: _Bound) -> None:
        getattr(self.native_on(model, alone), bound.method)(name, *bound.arguments)
        self._outputs[name] = bound
        self._filled.discard(name)

    def _clear(
        self, model: LoadedModel, alone: bool, method: str, bound: dict[str, _Bound]
    ) -> None:
        bound.clear()
        self._filled &= self._outputs.keys()
        getattr(self.native_on(model, alone), method)()

    def _can_repeat(self) -> bool:
        """Not if the run may have written over one of its own inputs."""
        if any(bound.lost for bound in self._inputs.values()):
            return False
        values = zip(self._outputs.items(), self._native.get_outputs(), strict=True)
        written = [
            (_bound("", (value,)) if name in self._filled else bound).addresses()
            for (name, bound), value in values
        ]
        read = [bound.addresses() for bound in self._inputs.values()]
        return not any(
            range(max(r.start, w.start), min(r.stop, w.stop)) for r in read for w in written
        )


def mark_repeatable(error: Exception, repeatable: bool) -> None:
    """Tells the owner whether it may repeat the run, should the error be a shortage."""
    if not repeatable:
        vars(error)["repeatable"] = False


def _copy_in(
    model: LoadedModel, alone: bool, native: Any, name: str, bound: _Bound
) -> tuple[int, int]:
    bind, arguments = getattr(native, bound.method), (name, *bound.arguments)
    if model.memory:
        return model.memory.copy(bind, arguments, alone)
    bind(*arguments)
    return 0, 0


def _is_on_the_host(bound: _Bound) -> bool:
    value = getattr(bound.arguments[0], "_ortvalue", bound.arguments[0])
    if _is_device(value):
        return bool(value.device_type() == _Device.cpu())
    with contextlib.suppress(AttributeError, RuntimeError):
        return bool(value.device_name().lower() == "cpu")
    return True


def take_over_bindings(lifecycle_of: Callable[[Any], Lifecycle | None]) -> None:
    """Libraries write `onnxruntime.IOBinding(session)`, which never calls the session's methods."""
    stock_init = onnxruntime.IOBinding.__init__

    @functools.wraps(stock_init)
    def init(self: Any, session: Any) -> None:
        stock_init(self, session)
        if lifecycle := lifecycle_of(session):
            self._iobinding = Binding(lifecycle)

    onnxruntime.IOBinding.__init__ = init
