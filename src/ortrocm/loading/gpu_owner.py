"""The owner of a model on an AMD GPU, which it can unload and load again.

Nothing runs again on a native session that has been refused memory. The call that was refused, and
those that overlapped it, are repeated one by one on a model that is loaded afresh.
"""

import contextlib
import functools
import logging
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ortrocm import _native
from ortrocm.compiling.compiler import Compiler
from ortrocm.errors import OrtRocmError
from ortrocm.loading import gpu_fault, provider_variables, registry, unloading
from ortrocm.loading.loaded_model import LoadedModel, StaleWeights
from ortrocm.loading.owner import LONG_WAIT, Attempt, Owner, wait_until
from ortrocm.loading.recipe import Recipe
from ortrocm.loading.reloadable import Reloadable
from ortrocm.memory import out_of_memory
from ortrocm.memory.account import SessionAccount
from ortrocm.memory.out_of_memory import Shortage
from ortrocm.memory.plan import Plan
from ortrocm.model.source import ModelChanged
from ortrocm.sizes import format_size

log = logging.getLogger(__name__)
T = TypeVar("T")

# A kernel whose library fails is left as half updated as one that is refused memory, and MIGraphX
# keeps a program that it could not compile. The error stays stock's; only the model is replaced.
_LIBRARY_FAILURE = re.compile(r"MIOPEN failure|Failed to call function")
# Seconds to wait for the calls on a failed model, which stop at their next allocation.
_BRIEF_WAIT = 1


class GpuOwner(Owner):
    def __init__(self, recipe: Recipe, plan: Plan, name: str | None, unload_after: float) -> None:
        super().__init__(None, plan)
        self._recipe, self._variables = recipe, provider_variables.current()
        # Metrics must be UTF-8, and a file's name need not be.
        self.model_name = (name or recipe.source.name).encode(errors="replace").decode()
        self.last_used = time.monotonic()
        self._lock = threading.RLock()  # held while a model is loaded, and for second tries
        self._retired: weakref.WeakSet[LoadedModel] = weakref.WeakSet()
        self._released = False
        self._reloadable = Reloadable(recipe)
        self._timers = unloading.idle_timers(self, unload_after)
        self.record = registry.add(self)
        unloading.enable_eviction(self.account)
        if self.compiler:
            self.compiler.publish = functools.partial(setattr, self.record, "compiles")
        try:
            self._model = self._load()
            self.attributes = self._model.attributes()
            if self._model.weights_in_place:
                recipe.source.remember_content()
            self._reloadable.check_setting(unload_after, self._label)
        except BaseException:
            self._release()
            raise
        self.last_used = time.monotonic()
        for timer in self._timers[1:]:  # until it has run, there is nothing to trim
            timer.start()

    @property
    def account(self) -> SessionAccount:
        return self._recipe.account

    @property
    def compiler(self) -> Compiler | None:
        return self._recipe.cache.compiler if self._recipe.cache else None

    @property
    def busy(self) -> bool:
        return self.calls.count > 0

    def call(self, attempt: Attempt[T], arguments: tuple[Any, ...]) -> T:
        try:
            while True:
                model = self._model or self._current()
                with model.leases:
                    try:
                        if not model.retired:
                            return attempt(model, False, *arguments)
                    except StaleWeights:
                        pass
                    except Exception as error:
                        if not (shortage := self._shortage_in(model, error)):
                            raise
                        break
                    self._retire(model)
            return self._try_again(attempt, arguments, shortage)
        finally:
            now = self.last_used = time.monotonic()
            for timer in self._timers:
                if timer.due <= now:
                    timer.start()

    def unload(self) -> None:
        if model := self._model:
            if obstacle := self._reloadable.prepare(model):
                raise OrtRocmError(f"Cannot unload {self._label}: {obstacle}.")
            if not model.pooled:
                # An output on the GPU keeps the whole arena, which cannot shrink without its model.
                self.trim_if_idle()
            self._unload(model, "the program asks for it")
        if not self.calls.mine:  # as in a signal handler
            leaving = list(self._retired)
            wait_until(lambda: all(model.freed for model in leaving))
        self.account.rest()

    def unload_if_idle(self, reason: str) -> bool:
        """A call that arrives meanwhile keeps the model for as long as it lasts."""
        if not (model := self._model) or self.busy or not self.open:
            return False
        if obstacle := self._reloadable.futility(model) or self._reloadable.prepare(model):
            log.debug("Not unloading %s: %s", self._label, obstacle)
        if obstacle or self.busy:
            return False
        self._reloadable.was_automatic()
        self._unload(model, reason)
        self.account.rest()
        return True

    def unloading_obstacle(self) -> str | None:
        model = self._model
        return self._reloadable.futility(model) or self._reloadable.obstacle(model)

    def make_way(self) -> None:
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
        if not self.busy:
            with self.calls:
                if self.open:
                    self.trim()
                    self.account.rest()

    def record_for_replay(self, method: str, *arguments: Any) -> None:
        if method == "end_profiling":
            self._recipe.profiling_ended = True
        else:
            self._recipe.later_calls.append((method, arguments))

    @property
    def _label(self) -> str:
        name = self.model_name or "from bytes"
        return f"session {self.record.serial} ({name}) on {self.plan.device}"

    def _current(self) -> LoadedModel:
        with self._lock:
            model = self._model = self._model or self._load()
        self._reloadable.has_come_back()
        return model

    def _unload(self, model: LoadedModel, reason: str) -> None:
        log.debug("Unloading %s: %s", self._label, reason)
        self.record.unloads += 1
        self._retire(model)

    def _try_again(
        self, attempt: Attempt[T], arguments: tuple[Any, ...], shortage: Shortage | None
    ) -> T:
        """Ends at the latest with a try alone on a fresh model, which no other call has seen."""
        relief, patience, final = unloading.Relief(self), _BRIEF_WAIT, False
        with self._lock:
            while True:
                # It holds no lease now, so its failed model is in nobody's way while it waits.
                if shortage:
                    self._relieve(shortage, relief, final=final)
                all_freed = self._make_room(patience)
                model, shortage = self._model, None
                last_resort = model is None and (all_freed or patience == LONG_WAIT)
                patience = LONG_WAIT if model is None else patience
                model = model or self._load()
                with model.leases:
                    try:
                        if not model.retired:
                            return attempt(model, True, *arguments)
                    except StaleWeights:
                        self._retire(model)
                    except Exception as error:
                        if not (shortage := self._shortage_in(model, error)):
                            raise
                    finally:
                        self._model = None if model.retired else model
                final = last_resort or not model.retired

    def _load(self) -> LoadedModel:
        unloading.make_room_to_load(self, self._recipe.source.size)
        exclusive, relief = False, unloading.Relief(self)
        while True:
            log.debug("Loading %s%s", self._label, " again" if self._recipe.loads else "")
            try:
                with provider_variables.as_they_were(self._variables):
                    model = self._recipe.load(exclusive=exclusive)
                self.record.loaded = True
                return model
            except Exception as error:
                gpu_fault.raise_if_fatal(error, self.account.device)
                if not (shortage := out_of_memory.recognise(error, self.account)):
                    raise
            self.record.shortages += 1
            if shortage.is_hopeless(self.account):
                break
            if not relief.helps(shortage, patient=exclusive):
                if exclusive:
                    break
                exclusive = self._recipe.has_run_short = True
            self._make_room(LONG_WAIT)
        self.account.trim()
        raise out_of_memory.explain(shortage, self.account) from shortage.error

    def _shortage_in(self, model: LoadedModel, error: Exception) -> Shortage | None:
        """None if the error is stock's own. It retires a model that cannot be trusted."""
        gpu_fault.raise_if_fatal(error, self.account.device)
        if not (shortage := out_of_memory.recognise(error, self.account)):
            if _LIBRARY_FAILURE.search(str(error)) and not self._recipe.source.obstacle():
                log.debug("A library failed in %s, so its model will be loaded again", self._label)
                self._retire(model)
            return None

        size = format_size(shortage.requested) if shortage.requested else "memory"
        log.debug("%s was refused %s", self._label, size)
        self.record.shortages += 1
        # A refusal in a bind leaves the model sound. Without the guard there is no telling.
        if (model.memory and model.memory.refusal) or not self.account.guarded:
            self._recipe.has_run_short = True
            self._retire(model)
        return shortage

    def _relieve(self, shortage: Shortage, relief: unloading.Relief, *, final: bool) -> None:
        """Makes room for another try, or raises if that is not worth while."""
        obstacle = None if self._model else self._recipe.source.obstacle()
        if not (obstacle or shortage.is_hopeless(self.account)):
            helped = relief.helps(shortage, patient=final)
            if shortage.repeatable and (helped or not final):
                return
        remark = str(ModelChanged(obstacle)) if obstacle else ""
        raise out_of_memory.explain(shortage, self.account, remark) from shortage.error

    def _retire(self, model: LoadedModel) -> None:
        if not model.retired:
            self.record.loaded = False
        self._retired.add(model)
        if self._model is model:
            self._model = None
        model.retire()

    def _make_room(self, patience: float) -> bool:
        """Whether this session's failed models have all been freed."""
        self.trim()
        unloading.trim_idle_sessions(self.account.device.index)
        others = [model for model in list(self._retired) if not model.leases.mine]
        return wait_until(lambda: all(model.freed for model in others), patience)

    def _release(self) -> None:
        registry.remove(self.record)
        super()._release()
        self.account.close()
        self._released = True
        if held := self.account.usage().held:
            log.info("%s stay on %s while OrtValues use them", format_size(held), self.plan.device)

    def _is_released(self) -> bool:
        return self._released

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then Python may have emptied the modules, and the kernel is about to free everything.
        if not (self._released or is_exiting()):
            self._release()
