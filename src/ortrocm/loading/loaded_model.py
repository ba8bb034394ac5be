"""A native session and what it holds. It is replaced only as a whole."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import onnxruntime

from ortrocm import _native
from ortrocm.compiling.compile_cache import Programs
from ortrocm.memory.account import SessionAccount
from ortrocm.ort import private
from ortrocm.ort.private import Stock, native_session
from ortrocm.ort.run_entries import SHRINK

Shapes = dict[str, tuple[int, ...]]  # of a run's inputs
BeforeRun = Callable[[Shapes], None]


class StaleModel(Exception):
    """The call cannot be made on this loaded model, but could be on a fresh one."""


STALE = (StaleModel, _native.Reentered)


class Dependant(Protocol):
    """Has a raw pointer to the native session, as an IOBinding does."""

    def leave(self, model: "LoadedModel") -> None: ...

    def can_leave(self) -> bool: ...

    def pins_memory(self) -> bool: ...


class LoadedModel:
    """Use it only `with model.leases`, and then only if it is not `retired`.

    `stock` is ONNX Runtime's own session object. Calls go to its methods; see `run` for one.
    `account` and `memory` are None on a provider that ortrocm does not manage.
    """

    def __init__(
        self,
        stock: Any,
        account: SessionAccount | None = None,
        memory: _native.ModelMemory | None = None,
        *,
        pooled: bool = False,
        trimmable_arena: bool = False,
        in_place_of_a_gpu: bool = False,
        files: object = None,
        programs: Programs | None = None,
        weights_in_place: Callable[[], bool] | None = None,
        before_run: Iterable[BeforeRun] = (),
    ) -> None:
        self.stock, self.account, self.memory = stock, account, memory
        self.pooled, self._trimmable_arena = pooled, trimmable_arena
        self.in_place_of_a_gpu = in_place_of_a_gpu  # so it gets RunOptions that are meant for one
        self._files = files  # a copy that it was loaded from
        self.programs = programs  # MIGraphX's, with those that are kept for other shapes
        self.weights_in_place = weights_in_place
        self.before_run = [*before_run, *[self._check_weights] * bool(weights_in_place)]
        self.last_shapes: dict[str, Any] | None = None  # of the latest run that has succeeded
        self.leases = _native.Leases()
        self.retired = False
        self.handed_out = False  # the program has been given the native session
        self._own_references = self._references()
        self.dependants: weakref.WeakSet[Dependant] = weakref.WeakSet()
        # Only where ortrocm has turned stock's fallback off, and knows what else its `run` does.
        self._inputs: frozenset[str] | None = None
        if memory:
            with contextlib.suppress(UnicodeDecodeError):
                self._outputs = [output.name for output in stock.get_outputs()]
                self._inputs = frozenset(argument.name for argument in stock.get_inputs())

    def run(self, output_names: Any, feed: Any, run_options: Any) -> Any:
        """Stock's own lists these names anew each time, which is a fifth of a small run."""
        if self._inputs and self._inputs.issubset(feed.keys()):
            return native_session(self.stock).run(output_names or self._outputs, feed, run_options)
        return Stock.run(self.stock, output_names, feed, run_options)

    def run_with_ort_values(self, output_names: Any, feed: Any, run_options: Any) -> Any:
        return Stock.run_with_ort_values(self.stock, output_names, feed, run_options)

    def run_and_keep(self, output_names: Any, feed: Any, run_options: Any) -> Any:
        """The run of warm(). It takes the place of `run`, and so has the model's turn."""
        outputs = self.run(output_names, feed, run_options)
        if self.programs:
            self.programs.keep_warm()
        return outputs

    def attributes(self) -> dict[str, Any]:
        """What ONNX Runtime's session keeps of its model, less all that keeps the model alive."""
        return {k: None if k in private.NATIVE_VIEWS else v for k, v in vars(self.stock).items()}

    def retire(self) -> None:
        """Frees the native session, now or when the last lease is given back."""
        if not self.retired:
            self.retired = True
            self.leases.when_idle(self._free)

    @property
    def native(self) -> Any:
        return native_session(self.stock)

    @property
    def exposed(self) -> bool:
        """Whether the program may hold the native session now. A mere `hasattr` lets go of it."""
        return self.handed_out and self._references() > self._own_references

    @property
    def freed(self) -> bool:
        return self.stock is None

    def _check_weights(self, shapes: dict[str, Any]) -> None:
        """For a provider that reads its external weights again whenever the shapes change."""
        if shapes != self.last_shapes and self.weights_in_place and not self.weights_in_place():
            raise StaleModel

    def trim_arena(self) -> None:
        """The arena shrinks only at the end of a run, so this starts one that is cancelled."""
        # A model's first run would take library handles, and so more than it gives back.
        if not (self._trimmable_arena and self.account and self.memory and self.memory.has_run):
            return
        options = onnxruntime.RunOptions()
        options.add_run_config_entry(SHRINK, f"gpu:{self.account.device.index}")
        options.terminate, options.log_severity_level = True, 4
        arguments: Any = ([self.stock.get_outputs()[0].name], {}, options)
        with contextlib.suppress(private.Fail):  # that it was cancelled
            # Beside one of the model's runs, it would take library handles of its own.
            self.memory.copy(self.native.run, arguments, self.leases.count > 1)

    def _references(self) -> int:
        return sys.getrefcount(getattr(self.stock, "_sess", None))

    def _free(self) -> None:
        try:
            for dependant in list(self.dependants):
                dependant.leave(self)
        finally:
            # The traceback of a failed run may keep `stock`, so it is emptied too.
            vars(self.stock).clear()
            self.stock = self._files = self.programs = None
            self.before_run = []
