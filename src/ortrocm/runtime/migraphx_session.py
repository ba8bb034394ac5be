"""What MIGraphX's provider needs beyond ROCm's."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from ortrocm.runtime.gate import Gate
from ortrocm.runtime.gpu_session import GpuSession, Setup, T
from ortrocm.runtime.out_of_memory import Shortage


class MigraphxSession(GpuSession):
    def __init__(self, setup: Setup, gate: Gate, recreate: Callable[[], Any]) -> None:
        super().__init__(setup, gate)
        self._recreate = recreate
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

    def bind(self, call: Callable[..., T], args: tuple[Any, ...]) -> T:
        with self._turn:
            return super().bind(call, args)

    def _alone(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _recover(self, shortage: Shortage) -> None:
        self.trim()
        # After a failed compile the provider keeps the uncompiled program for that shape.
        if shortage.in_library and self._arena:
            previous, self._arena = self._arena, None
            try:
                self.open(self._recreate)
            finally:
                self._arena = self._arena or previous
