"""An IOBinding that outlives its native session.

ONNX Runtime's IOBinding is a thin wrapper around a native object, which has a raw pointer to its
session. `Binding` takes that object's place. It remembers what is bound, and binds it again to
whichever model is loaded.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import onnxruntime

from ortrocm.errors import OrtRocmError
from ortrocm.loading import runs
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.memory.out_of_memory import forbid_repeating
from ortrocm.ort import private
from ortrocm.ort.private import Stock
from ortrocm.session.bound_value import BoundValue
from ortrocm.session.lifecycle import Lifecycle


class Binding:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self.lifecycle, lifecycle.has_bound = lifecycle, True
        if steps := lifecycle.owner.steps:
            steps.check.note_unchecked("an IOBinding")
        self._model: LoadedModel | None = None
        self._native: Any = None
        self._answers: Any = None  # the outputs, for as long as it is bound to no model
        self._lock = threading.RLock()  # the last lease on a model may be another thread's
        self._inputs: dict[str, BoundValue] = {}
        self._outputs: dict[str, BoundValue] = {}
        self._filled: set[str] = set()  # outputs bound to a device alone, and since allocated
        # Inputs that may have been copied with no guard to see where to, and those lost that way.
        self._unseen: set[str] = set()
        self._lost: set[str] = set()

    def bind_input(self, name: str, *arguments: Any) -> None:
        self.lifecycle.call(self._bind_input, name, BoundValue.of("bind_input", *arguments))

    def bind_ortvalue_input(self, name: str, value: Any) -> None:
        self.lifecycle.call(self._bind_input, name, BoundValue.of("bind_ortvalue_input", value))

    def bind_output(self, name: str, *arguments: Any) -> None:
        self.lifecycle.call(self._bind_output, name, BoundValue.of("bind_output", *arguments))

    def bind_ortvalue_output(self, name: str, value: Any) -> None:
        self.lifecycle.call(self._bind_output, name, BoundValue.of("bind_ortvalue_output", value))

    def clear_binding_inputs(self) -> None:
        self.lifecycle.check_usable()
        with self._lock:
            self._inputs, self._unseen, self._lost = {}, set(), set()
            if self._native:
                self._native.clear_binding_inputs()

    def clear_binding_outputs(self) -> None:
        self.lifecycle.check_usable()
        with self._lock:
            self._outputs, self._filled, self._answers = {}, set(), None
            if self._native:
                self._native.clear_binding_outputs()

    def get_outputs(self) -> Any:
        self.lifecycle.check_usable()
        if (answers := self._answers) is not None:
            return answers
        return self.lifecycle.call(self._forward, "get_outputs")

    def copy_outputs_to_cpu(self) -> Any:
        self.lifecycle.check_usable()
        if (answers := self._answers) and all(a.has_value() and a.is_tensor() for a in answers):
            return [answer.numpy().copy() for answer in answers]
        return self.lifecycle.call(self._forward, "copy_outputs_to_cpu")

    def __getattr__(self, method: str) -> Callable[..., Any]:
        """The other methods that change nothing, such as synchronize_outputs."""
        if method.startswith("_") or not hasattr(private.NativeBinding, method):
            raise AttributeError(method)
        return functools.partial(self.lifecycle.call, self._forward, method)

    def run(self, model: LoadedModel, exclusive: bool, run_options: Any) -> None:
        native = self.native_on(model, exclusive)
        if self._lost:
            raise OrtRocmError(
                "The model was loaded again, and without the guard these inputs cannot be carried "
                f"over from the GPU: {', '.join(sorted(self._lost))}. Bind them again."
            )
        devices = {name: bound.device_alone for name, bound in self._outputs.items()}
        variant = hash((*devices.items(), len(self._filled)))
        shapes = {name: bound.shape for name, bound in self._inputs.items()}
        function = model.native.run_with_iobinding
        try:
            runs.run(model, exclusive, function, (native,), run_options, variant, shapes)
        except Exception as error:
            if self._unseen or self._writes_over_an_input():
                forbid_repeating(error)
            raise
        self._filled.update(name for name, device in devices.items() if device is not None)

    def native_on(self, model: LoadedModel, exclusive: bool) -> Any:
        """The native binding for this model, on which the caller holds a lease."""
        if self._model is model:
            return self._native
        if previous := self._model:
            self.leave(previous)
        native = private.NativeBinding(model.native)
        uploads = {
            n: _copy_in(model, exclusive, native, n, bound) for n, bound in self._inputs.items()
        }
        for name, bound in self._outputs.items():
            getattr(native, bound.method)(name, *bound.arguments)
        with self._lock:
            self._model, self._native, self._answers = model, native, None
            model.dependants.add(self)
            for name, upload in uploads.items():
                self._note_input(model, name, self._inputs[name], upload)
        return native

    def leave(self, model: LoadedModel) -> None:
        """Saves what only the native binding has. None of this touches the native session."""
        with self._lock:
            if self._model is not model:
                return
            if self.lifecycle.is_usable():
                inputs = {n: b for n, b in self._inputs.items() if n not in self._unseen}
                inputs.update((n, b.downloaded()) for n, b in self._inputs.items() if b.upload[1])
                self._inputs, self._outputs = inputs, self._outputs_as_they_are()
                # A copy, since in 1.32 the binding's own list keeps the native session alive.
                answers = private.NativeValues()
                for answer in self._native.get_outputs():
                    answers.push_back(answer)
                self._answers = answers
            else:
                self._inputs, self._outputs = {}, {}
            native, self._model, self._native = self._native, None, None
            self._lost, self._unseen, self._filled = self._lost | self._unseen, set(), set()
            native.clear_binding_inputs()  # an output that the caller holds keeps `native` alive

    def can_leave(self) -> bool:
        return not self._unseen

    def pins_memory(self) -> bool:
        """Whether a run has allocated one of its outputs on the GPU."""
        with self._lock:
            return any(not self._outputs[name].is_on_the_host for name in self._filled.copy())

    def _outputs_as_they_are(self) -> dict[str, BoundValue]:
        """As in stock, an output that a run has allocated is bound from then on."""
        values = self._native.get_outputs()
        return {
            name: BoundValue.of("bind_ortvalue_output", values[i])
            if name in self._filled
            else bound
            for i, (name, bound) in enumerate(self._outputs.items())
        }

    def _writes_over_an_input(self) -> bool:
        read = [bound.addresses() for bound in self._inputs.values()]
        written = [bound.addresses() for bound in self._outputs_as_they_are().values()]
        return any(max(r.start, w.start) < min(r.stop, w.stop) for r in read for w in written)

    def _bind_input(
        self, model: LoadedModel, exclusive: bool, name: str, bound: BoundValue
    ) -> None:
        try:
            upload = _copy_in(model, exclusive, self.native_on(model, exclusive), name, bound)
        except Exception:
            # ONNX Runtime gives a new name its slot before the copy, and makes the slot after it.
            # The next bind of that name would write out of bounds (IOBinding.cc, 1.17 to 1.23).
            if name not in self._inputs:
                self.leave(model)
            raise
        self._note_input(model, name, bound, upload)

    def _note_input(
        self, model: LoadedModel, name: str, bound: BoundValue, upload: tuple[int, int]
    ) -> None:
        bound.upload, self._inputs[name] = upload, bound
        self._lost.discard(name)
        self._unseen.discard(name)
        if model.account and not model.account.guarded and not upload[1] and bound.is_on_the_host:
            self._unseen.add(name)

    def _bind_output(
        self, model: LoadedModel, exclusive: bool, name: str, bound: BoundValue
    ) -> None:
        getattr(self.native_on(model, exclusive), bound.method)(name, *bound.arguments)
        self._outputs[name] = bound
        self._filled.discard(name)

    def _forward(self, model: LoadedModel, exclusive: bool, method: str) -> Any:
        return getattr(self.native_on(model, exclusive), method)()


def _copy_in(
    model: LoadedModel, exclusive: bool, native: Any, name: str, bound: BoundValue
) -> tuple[int, int]:
    bind, arguments = getattr(native, bound.method), (name, *bound.arguments)
    if model.memory:
        return model.memory.copy(bind, arguments, exclusive)
    bind(*arguments)
    return 0, 0


def take_over_bindings(ours: Any) -> None:
    """Libraries write `onnxruntime.IOBinding(session)`, which never calls the session's methods.

    They also call the base class's `run_with_iobinding`, which takes only a native binding.
    """
    stock_init, stock_run = onnxruntime.IOBinding.__init__, Stock.run_with_iobinding

    @functools.wraps(stock_run)
    def run_with_iobinding(self: Any, iobinding: Any, run_options: Any = None) -> None:
        run = ours.run_with_iobinding if isinstance(self, ours) else stock_run
        run(self, iobinding, run_options)

    @functools.wraps(stock_init)
    def init(self: Any, session: Any) -> None:
        stock_init(self, session)
        if isinstance(session, ours):
            self._iobinding = Binding(session._lifecycle)
            # 1.32 keeps the native session here, and with it its memory. Only WebGPU needs that.
            if not getattr(self, "_is_webgpu_session", True):
                self._session = None

    onnxruntime.IOBinding.__init__ = init
    Stock.__base__.run_with_iobinding = run_with_iobinding
