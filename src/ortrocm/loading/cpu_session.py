"""A GPU session's model on the CPU: loaded from its recipe when first wanted, dropped when idle."""

import copy
import ctypes
import dataclasses
import functools
import threading
import time
import weakref
from typing import Any

import onnxruntime

from ortrocm import _native
from ortrocm._native import RunBounds
from ortrocm.hardware import hip
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.owner import LONG_WAIT
from ortrocm.loading.recipe import Recipe
from ortrocm.loading.request import Run
from ortrocm.loading.unloading import TRIM_AFTER
from ortrocm.memory import host
from ortrocm.model.source import ModelChanged
from ortrocm.ort import c_api, copying, private
from ortrocm.providers.options import CPU
from ortrocm.sizes import format_size

FORBIDS_CPU = "session.disable_cpu_ep_fallback"
_WRITES_CONTEXT = "ep.context_enable"
_COPIES_WHILE_LOADING = 2  # Of the weights: as they are parsed, and as they are packed.


class CpuUnavailable(Exception):
    """The CPU cannot load the model, or cannot run it within the bounds. The text says why."""

    def __init__(self, reason: str, *, timed_out: bool = False) -> None:
        super().__init__(reason)
        self.timed_out = timed_out


class CpuSession:
    """Use it outside any lease: a run on the CPU may be long, and close() waits for leases."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._model: LoadedModel | None = None
        self._files: object = None  # A copy that the model was loaded from.
        self._loading = threading.RLock()
        self._last_used = 0.0
        self._refusal: str | None = None  # Why it can never be loaded.
        self._closed = False

    def run(self, run: Run) -> Any:
        """A run whose answer the caller is owed, and which therefore has no bounds."""
        try:
            return run.on(self._loaded())
        finally:
            self._last_used = time.monotonic()

    def run_within(self, seconds: float, run: Run) -> Any:
        """An optional run, bounded in time and by the host's spare memory.

        Of the caller's RunOptions, only `terminate` counts.
        """
        self.check_room()
        model, spare = self._loaded(), host.spare_bytes()
        options, flag = onnxruntime.RunOptions(), onnxruntime.RunOptions.terminate
        options.log_severity_level = 4
        is_cancelled = None if run.options is None else functools.partial(flag.fget, run.options)
        bounds = RunBounds(
            functools.partial(flag.fset, options, True), is_cancelled, seconds, spare
        )
        try:
            return dataclasses.replace(run, options=options).on(model)
        except Exception:
            if bounds.end() == RunBounds.Passed.TIME:
                reason = f"the CPU takes more than {seconds:.3g} s"
                raise CpuUnavailable(reason, timed_out=True) from None
            if bounds.end() == RunBounds.Passed.MEMORY:
                self._model = None  # Its arena has that memory.
                reason = f"the CPU takes more than the {format_size(spare)} that the host can spare"
                raise CpuUnavailable(reason) from None
            raise
        finally:
            bounds.end()
            self._last_used = time.monotonic()

    def check_room(self) -> None:
        """For work that is optional."""
        needed = 0 if self._model else _COPIES_WHILE_LOADING * self._recipe.source.size
        if needed and needed > (spare := host.spare_bytes()):
            raise CpuUnavailable(
                f"the CPU needs {format_size(needed)} to load the model, and the host can spare "
                f"{format_size(spare)}"
            )

    def hand_over(self) -> LoadedModel:
        """The model, for a session that moves to the CPU. Freeing it leaves this one as it is."""
        self._recipe.source.forget_changes()
        return LoadedModel(
            copy.copy(self._loaded().stock), files=self._files, in_place_of_a_gpu=True
        )

    def drop(self) -> None:
        """Runs in progress keep the model until they end."""
        if self._model:
            self._model = self._files = None
            # glibc keeps what the weights and the arena have freed, for the process's later use.
            ctypes.CDLL(None).malloc_trim(0)

    def close(self) -> None:
        self._closed = True
        self.drop()

    def _loaded(self) -> LoadedModel:
        # The lock only spares the host a second copy. Its holder may be in a finalizer that waits
        # for this very thread, so the wait has an end.
        locked = not self._model and self._loading.acquire(timeout=LONG_WAIT)
        try:
            return self._model or self._load()
        finally:
            if locked:
                self._loading.release()

    def _load(self) -> LoadedModel:
        recipe = self._recipe
        if not recipe.options_are_a_copy:
            raise CpuUnavailable("its SessionOptions could not be kept as they were")
        if self._refusal:
            raise CpuUnavailable(self._refusal)
        try:
            with recipe.source.again() as (source, files):
                stock = load_on_cpu(source, recipe.options, recipe.disabled_optimizers)
        except ModelChanged as error:
            raise CpuUnavailable(f"the model cannot be loaded again: {error.reason}") from error
        except private.NoKernel as error:
            self._refusal = f"the CPU lacks a kernel: {error}"
            raise CpuUnavailable(self._refusal) from error
        except Exception as error:
            raise CpuUnavailable(f"the CPU cannot load the model: {error}") from error
        model = LoadedModel(stock, files=files, in_place_of_a_gpu=True)
        if not self._closed:
            self._model, self._files, self._last_used = model, files, time.monotonic()
            self._look_in(TRIM_AFTER)
        return model

    def _look_in(self, seconds: float) -> None:
        _native.call_later(hip.library(), seconds, functools.partial(_expire, weakref.ref(self)))


def _expire(reference: "weakref.ref[CpuSession]") -> None:
    if (session := reference()) and session._model:
        if (left := session._last_used + TRIM_AFTER - time.monotonic()) > 0:
            session._look_in(left)
        else:
            session.drop()


def load_on_cpu(model: str | bytes, options: Any, disabled_optimizers: set[str]) -> Any:
    """ONNX Runtime's own session. Naming the CPU leaves out any device that the options attach."""
    native = private.parse(for_second_session(options), model)
    native.initialize_session([CPU], [{}], disabled_optimizers)
    return private.wrap(native, options if copying.obstacle(options) else copying.copy(options))


def for_second_session(options: Any) -> Any:
    """The same options, but they write none of the first session's files, and allow the CPU."""
    if copying.obstacle(options):
        return options
    options = copying.copy(options)
    options.enable_profiling, options.optimized_model_filepath = False, ""
    for key in (_WRITES_CONTEXT, FORBIDS_CPU):
        if c_api.config_entry(options, key) == "1":
            c_api.set_config_entry(options, key, "0")
    return options
