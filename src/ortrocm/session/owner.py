"""The one owner of a session's loaded model. It hands out leases, and replaces a model that failed.

Nothing runs again on a native session that has been refused memory. The call that was refused, and
those that overlapped it, are repeated one by one on a model that is loaded afresh.
"""

import contextlib
import logging
import re
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ortrocm import _native
from ortrocm.memory import out_of_memory
from ortrocm.memory.account import SessionAccount
from ortrocm.memory.plan import Plan
from ortrocm.session import registry, room
from ortrocm.session.loaded_model import LoadedModel, StaleWeights
from ortrocm.session.model_source import ModelChanged
from ortrocm.session.recipe import Recipe
from ortrocm.sizes import format_size

log = logging.getLogger(__name__)
T = TypeVar("T")
# Takes the model, whether the call must have the GPU alone, and the call's own arguments.
Attempt = Callable[..., T]

# A kernel whose library fails is left as half updated as one that is refused memory, and MIGraphX
# keeps a program that it could not compile. The error stays stock's; only the model is replaced.
_LIBRARY_FAILURE = re.compile(r"MIOPEN failure|Failed to call function")
# Seconds to wait for the calls on a failed model, which stop at their next allocation.
_BRIEF_WAIT, _LONG_WAIT = 1, 30


class Owner:
    """For a provider that ortrocm does not manage: its model is loaded once, and stays."""

    def __init__(self, model: LoadedModel | None, plan: Plan) -> None:
        self._model, self.plan = model, plan
        self.attributes = model.attributes() if model else {}
        self.calls = _native.Leases()  # a call may outlast several models
        self.open = True  # to new calls
        self._closed = False
        self.users: weakref.WeakSet[object] = weakref.WeakSet()  # a session, and its copies

    def call(self, attempt: Attempt[T], arguments: tuple[Any, ...]) -> T:
        """The caller holds a lease on `calls`, and has seen `open`."""
        assert self._model
        with self._model.leases:
            return attempt(self._model, False, *arguments)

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
            wait_until(self._is_released, _LONG_WAIT)  # the last caller may still be at it

    def unload(self) -> None:
        """Gives the model's memory back, if it can be loaded again the same."""

    def trim(self) -> None:
        """The caller holds a lease on `calls`."""

    def remember(self, method: str, *arguments: Any) -> None:
        """Of a call that has changed the native session."""

    def _release(self) -> None:
        if self._model:
            self._model.retire()
        self._model = None

    def _is_released(self) -> bool:
        return self._model is None


class GpuOwner(Owner):
    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        super().__init__(None, plan)
        self._recipe = recipe
        self._lock = threading.RLock()  # held while a model is loaded, and for second tries
        self._retired: weakref.WeakSet[LoadedModel] = weakref.WeakSet()
        self._released = False
        self._serial = registry.add(self)
        try:
            self._model = self._load()
            self.attributes = self._model.attributes()
        except BaseException:
            self._release()
            raise

    @property
    def account(self) -> SessionAccount:
        return self._recipe.account

    @property
    def model_name(self) -> str:
        return self._recipe.source.name.encode(errors="replace").decode()  # metrics must be UTF-8

    def call(self, attempt: Attempt[T], arguments: tuple[Any, ...]) -> T:
        while True:
            model = self._model or self._current()
            with model.leases:
                try:
                    if not model.retired:
                        return attempt(model, False, *arguments)
                except StaleWeights:
                    pass
                except Exception as error:
                    if not self._ran_short(model, error):
                        raise
                    break
                self._retire(model)
        return self._try_again(attempt, arguments)

    def unload(self) -> None:
        if (model := self._model) and not self._recipe.source.obstacle():
            self._retire(model)
            self.account.trim()

    def trim(self) -> None:
        log.debug("Trimming %s", self._label)
        if model := self._model:
            with model.leases, contextlib.suppress(_native.Untrusted):
                if not model.retired:
                    model.trim_arena()
        self.account.trim()

    def trim_if_idle(self) -> None:
        if not self.calls.count:
            with self.calls:
                if self.open:
                    self.trim()

    def remember(self, method: str, *arguments: Any) -> None:
        if method == "end_profiling":
            self._recipe.profiling_ended = True
        else:
            self._recipe.later_calls.append((method, arguments))

    @property
    def _label(self) -> str:
        return f"session {self._serial} ({self.model_name or 'from bytes'}) on {self.plan.device}"

    def _current(self) -> LoadedModel:
        with self._lock:
            model = self._model = self._model or self._load()
            return model

    def _try_again(self, attempt: Attempt[T], arguments: tuple[Any, ...]) -> T:
        """Ends at the latest with a try alone on a fresh model, which no other call has seen."""
        with self._lock:
            patience = _BRIEF_WAIT
            while True:
                all_freed = self._make_room(patience)
                model = self._model
                last_resort = model is None and (all_freed or patience == _LONG_WAIT)
                patience = _LONG_WAIT if model is None else patience
                model = model or self._load()
                with model.leases:
                    try:
                        if not model.retired:
                            return attempt(model, True, *arguments)
                    except StaleWeights:
                        self._retire(model)
                    except Exception as error:
                        if not self._ran_short(model, error, alone=True, last_resort=last_resort):
                            raise
                    finally:
                        self._model = None if model.retired else model

    def _load(self) -> LoadedModel:
        for alone in (False, True):
            log.debug("Loading %s%s", self._label, " again" if self._recipe.loads else "")
            try:
                return self._recipe.load(alone=alone)
            except Exception as error:
                if not (shortage := out_of_memory.recognise(error, self.account)):
                    raise
            if alone or shortage.is_hopeless(self.account):
                break
            self._recipe.has_run_short = True
            self._make_room(_LONG_WAIT)
        assert shortage
        self.account.trim()
        raise out_of_memory.explain(shortage, self.account) from shortage.error

    def _ran_short(
        self,
        model: LoadedModel,
        error: Exception,
        *,
        alone: bool = False,
        last_resort: bool = False,
    ) -> bool:
        """False if the error is stock's own. A shortage that is not worth another try raises."""
        source = self._recipe.source
        if not (shortage := out_of_memory.recognise(error, self.account)):
            if _LIBRARY_FAILURE.search(str(error)) and not source.obstacle():
                log.debug("A library failed in %s, so its model will be loaded again", self._label)
                self._retire(model)
            return False

        size = format_size(shortage.requested) if shortage.requested else "memory"
        log.debug("%s was refused %s", self._label, size)
        obstacle = None
        # A refusal in a bind leaves the model sound. Without the guard there is no telling.
        if (model.memory and model.memory.refusal) or not self.account.guarded:
            self._recipe.has_run_short = True
            self._retire(model)
            obstacle = source.obstacle()
        final = last_resort or (alone and not model.retired)
        if final or obstacle or not shortage.repeatable or shortage.is_hopeless(self.account):
            remark = str(ModelChanged(obstacle)) if obstacle else ""
            raise out_of_memory.explain(shortage, self.account, remark) from shortage.error
        return True

    def _retire(self, model: LoadedModel) -> None:
        self._retired.add(model)
        if self._model is model:
            self._model = None
        model.retire()

    def _make_room(self, patience: float) -> bool:
        """Whether this session's failed models have all been freed."""
        self.trim()
        room.trim_idle_sessions(self.account.device.index)
        others = [model for model in list(self._retired) if not model.leases.mine]
        return wait_until(lambda: all(model.freed for model in others), patience)

    def _release(self) -> None:
        registry.remove(self._serial)
        super()._release()
        self.account.close()
        self._released = True
        if held := self.account.usage().held:
            log.info("%s stay on %s while OrtValues use them", format_size(held), self.plan.device)

    def _is_released(self) -> bool:
        return self._released

    def __del__(self) -> None:
        if not self._released:
            self._release()


def wait_until(condition: Callable[[], bool], seconds: float = float("inf")) -> bool:
    """It polls, and so holds no lock that Ctrl-C, a signal handler or a fork could leave held."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.0005)
    return True
