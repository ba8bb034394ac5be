"""What MIGraphX's provider needs beyond ROCm's."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

from onnxruntime import ExecutionMode

from ortrocm.errors import warn
from ortrocm.runtime.gate import Gate
from ortrocm.runtime.gpu_session import GpuSession, Setup, T
from ortrocm.runtime.out_of_memory import Shortage

log = logging.getLogger(__name__)


class MigraphxSession(GpuSession):
    def __init__(self, setup: Setup, gate: Gate, owner: Any, recreate: Callable[[], Any]) -> None:
        super().__init__(setup, gate)
        self._owner, self._recreate = owner, recreate
        self._model_stamp = _stamp(owner._model_path)
        options = owner._sess_options_initial
        if setup.device_index and options and options.execution_mode == ExecutionMode.ORT_PARALLEL:
            warn(
                f"With ORT_PARALLEL, MIGraphX runs on GPU 0 and not on {setup.plan.device}. Use "
                "ORT_SEQUENTIAL, or make that GPU device 0 with `ortrocm run --device`."
            )
        # The provider replaces its program for each new shape without a lock, so runs take turns.
        self._turn = threading.RLock()

    def open(self, create: Callable[[], Any]) -> None:
        super().open(create)
        assert self._arena
        self._charged(self._arena.start_small, ())

    def run(self, call: Callable[..., T], args: tuple[Any, ...], size: int, repeatable: bool) -> T:
        with self._turn:
            # MIGraphX allocates on the thread's current GPU, and the provider does not set it.
            self._hip.select(self.setup.device_index)
            return super().run(call, args, size, repeatable)

    def open_lane(self) -> None:
        """Every run must take its turn."""

    def attempt(self, call: Callable[..., T], args: tuple[Any, ...]) -> T:
        with self._turn:
            self._hip.select(self.setup.device_index)
            return super().attempt(call, args)

    def _alone(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _worth_retrying(self, shortage: Shortage) -> bool:
        stuck = shortage.in_library and self._obstacle_to_rebuilding()
        return not stuck and super()._worth_retrying(shortage)

    def _recover(self, shortage: Shortage) -> None:
        self.trim()
        # After a failed compile the provider keeps the uncompiled program for that shape.
        if not shortage.in_library or not self._arena:
            return
        if problem := self._obstacle_to_rebuilding() or self._rebuild():
            log.warning("This input shape may go on failing in this session: %s", problem)

    def _obstacle_to_rebuilding(self) -> str | None:
        if self._owner._has_bindings():
            return "it has IOBindings, so it cannot be rebuilt"
        if _stamp(self._owner._model_path) != self._model_stamp:
            return f"{self._owner._model_path} has changed, so it cannot be rebuilt"
        return None

    def _rebuild(self) -> str | None:
        previous, self._arena = self._arena, None
        try:
            self.open(self._recreate)
        except Exception as error:
            return f"rebuilding it failed: {error}"
        finally:
            self._arena = self._arena or previous
        return None


def _stamp(path: str | None) -> tuple[int, ...] | None:
    try:
        status = os.stat(path or "")
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns
