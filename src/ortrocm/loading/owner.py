"""The one owner of a session's loaded model. Every call takes a lease from it."""

import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ortrocm import _native
from ortrocm.compiling.compiler import Compiler
from ortrocm.errors import ProviderError
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.memory.plan import Plan
from ortrocm.providers.options import CPU

T = TypeVar("T")
# Takes the model, whether the call must have the GPU exclusive, and the call's own arguments.
Attempt = Callable[..., T]

LONG_WAIT = 30  # seconds, for calls that are about to end


class Owner:
    """For a provider that ortrocm does not manage: its model is loaded once, and stays."""

    def __init__(self, model: LoadedModel | None, plan: Plan) -> None:
        self._model, self.plan = model, plan
        self.attributes = model.attributes() if model else {}
        self.calls = _native.Leases()  # a call may outlast several models
        self.open = True  # to new calls
        self.steps: Any = None  # the session's Steps through which its runs go, if it has any
        self._closed = False
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # a session, and its copies

    @property
    def loaded(self) -> bool:
        return self._model is not None

    @property
    def compiler(self) -> Compiler | None:
        return None

    @property
    def model(self) -> LoadedModel | None:
        """The one that is loaded now, if any is. It takes a lease to use its native session."""
        return self._model

    def call(self, attempt: Attempt[T], arguments: tuple[Any, ...]) -> T:
        """The caller holds a lease on `calls`, and has seen `open`."""
        assert self._model
        with self._model.leases:
            return attempt(self._model, False, *arguments)

    def inspect(self, attempt: Attempt[T]) -> T:
        """A call with no arguments, which does not count as use of a model that is loaded."""
        if model := self._model:
            with model.leases:
                if not model.retired:
                    return attempt(model, False)
        return self.call(attempt, ())

    def drain(self) -> None:
        """Lets no new call in, and waits for those in progress, unless this thread is in one."""
        self.open = False
        if not self.calls.mine:  # as in a signal handler
            wait_until(lambda: not self.calls.count)

    def reopen(self) -> None:
        self.open = not self._closed

    def close(self) -> None:
        self._closed, self.open = True, False
        self.calls.when_idle(self._release)
        self.drain()
        if not self.calls.mine:
            wait_until(self._is_released, LONG_WAIT)  # the last caller may still be at it

    def unload(self) -> None:
        """Gives the model's memory back, or says why it cannot."""
        if self.plan.provider != CPU:
            raise ProviderError(f"ortrocm cannot unload a model from {self.plan.provider}.")

    def make_way(self) -> None:
        """Gives the model's memory back for one that is to replace it, if it can come back."""

    def trim(self) -> None:
        """The caller holds a lease on `calls`."""

    def record_for_replay(self, method: str, *arguments: Any) -> None:
        """Records a call that changes the native session, so that a reload can repeat it."""

    def _release(self) -> None:
        if self._model:
            self._model.retire()
        self._model = None

    def _is_released(self) -> bool:
        return self._model is None


def wait_until(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """It polls, and so holds no lock that Ctrl-C, a signal handler or a fork could leave held."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0005)
    return True
