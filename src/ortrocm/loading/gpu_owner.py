"""The owner of a model on an AMD GPU, which it can unload and load again.

Nothing runs again on a native session that has been refused memory. The call that was refused, and
those that overlapped it, are repeated one by one on a model that is loaded afresh.
"""

import contextlib
import dataclasses
import functools
import math
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from ortrocm import _native, postponed_log
from ortrocm.compiling.compile_cache import SessionCache
from ortrocm.compiling.compiler import Compiler
from ortrocm.errors import OrtRocmError, warn
from ortrocm.loading import gpu_fault, registry, reloadable, unloading
from ortrocm.loading.cpu_session import CpuSession
from ortrocm.loading.failed_step import Step, failed_step
from ortrocm.loading.loaded_model import STALE, LoadedModel
from ortrocm.loading.owner import LONG_WAIT, Attempt, Owner, wait_until
from ortrocm.loading.recipe import Recipe
from ortrocm.loading.retry import Retry
from ortrocm.memory import out_of_memory
from ortrocm.memory.account import SessionAccount
from ortrocm.memory.out_of_memory import Shortage
from ortrocm.memory.plan import Plan
from ortrocm.model.source import ModelChanged
from ortrocm.sizes import format_size

log = postponed_log.get_logger(__name__)
T = TypeVar("T")

# After these the native session is unsound: MIGraphX's provider keeps a program that it could not
# compile, and Conv takes a shape for seen that has no algorithm (rocm/nn/conv.cc, 1.17 to 1.22).
_LASTING_FAILURES = (Step.COMPILE, Step.SEARCH)
# Seconds to wait for a model that is being freed. A signal handler may be in the midst of that.
_FREEING_TIME = 5


def _can_reload(reference: "weakref.ref[Recipe]") -> bool:
    return bool((recipe := reference()) and not reloadable.reload_obstacle(recipe))


class GpuOwner(Owner):
    def __init__(self, recipe: Recipe, plan: Plan, name: str | None, unload_after: float) -> None:
        super().__init__(None, plan)
        self._recipe, self.cpu = recipe, CpuSession(recipe)
        # Metrics must be UTF-8, and a file's name need not be.
        self.model_name = (name or recipe.source.name).encode(errors="replace").decode()
        self.last_used = time.monotonic()
        self._lock = threading.RLock()  # held while a model is loaded, and for second tries
        self._retired: weakref.WeakSet[LoadedModel] = weakref.WeakSet()
        self._released = False
        self._evicted_at = -math.inf
        self._timers = unloading.idle_timers(self, unload_after)
        self.record = registry.add(self)
        unloading.enable_eviction(self.account)
        if self.compiler:
            self.compiler.compiles.on_change = self.record.show_compiles
            self.compiler.patience.can_reload = functools.partial(_can_reload, weakref.ref(recipe))
        try:
            self._model = self._load()
            self.attributes = self._model.attributes()
            if math.isfinite(unload_after) and (why := reloadable.unload_obstacle(recipe, None)):
                warn(f"unload_after has no effect on {self._label}: {why}.")
        except BaseException:
            self._release()
            raise
        finally:
            postponed_log.flush()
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
    def cache(self) -> SessionCache | None:
        return self._recipe.cache

    @property
    def compiling(self) -> bool:
        return bool(self.compiler and self.compiler.compiles.running)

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
                    except STALE:
                        self.replace_stale(model)
                    except Exception as error:
                        if not (shortage := self.shortage_in(model, error)):
                            raise
                        break
                    self._retire(model)
            with self._lock:
                return Retry(self, attempt, arguments, shortage).run()
        finally:
            now = self.last_used = time.monotonic()
            for timer in self._timers:
                if timer.due <= now:
                    timer.start()
            if postponed_log.pending:
                postponed_log.flush()

    def unload(self) -> None:
        self.cpu.drop()
        self._recipe.source.forget_changes()
        if model := self._model:
            if obstacle := reloadable.prepare_to_unload(self._recipe, model):
                raise OrtRocmError(f"Cannot unload {self._label}: {obstacle}.")
            if not model.pooled:
                # An output on the GPU keeps the whole arena, which cannot shrink without its model.
                self.trim_if_idle()
            self._unload(model, "the program asks for it")
        if not self.calls.mine:  # as in a signal handler
            leaving = list(self._retired)
            wait_until(lambda: all(model.freed for model in leaving))
        self.account.rest()
        self._trim_host()

    def unload_if_idle(self, reason: str) -> bool:
        """A call that arrives meanwhile keeps the model for as long as it lasts."""
        if not (model := self._model) or self.busy or not self.open:
            return False
        obstacle = reloadable.futility(model) or reloadable.prepare_to_unload(self._recipe, model)
        if obstacle:
            log.debug("Not unloading %s: %s", self._label, obstacle)
        if obstacle or self.busy:
            return False
        self._evicted_at = time.monotonic()
        self._unload(model, reason)
        self.account.rest()
        self._trim_host()
        return True

    def unloading_obstacle(self) -> str | None:
        model = self._model
        return reloadable.futility(model) or reloadable.unload_obstacle(self._recipe, model)

    def reload_obstacle(self) -> str | None:
        self._recipe.source.forget_changes()
        return reloadable.reload_obstacle(self._recipe)

    def make_way(self) -> None:
        if (model := self._model) and not self.reload_obstacle():
            self._retire(model)
            self.account.trim()

    def trim(self) -> None:
        if self.cache:
            self.cache.elsewhere.drop_unstored()
        self._trim()

    def _trim(self, *, for_idleness: bool = False) -> None:
        log.debug("Trimming %s", self._label)
        if model := self._model:
            with model.leases, contextlib.suppress(_native.Untrusted):
                if not model.retired:
                    model.trim_arena()
        (self.account.rest if for_idleness else self.account.trim)()
        if self.cache:
            self.cache.thrashing.forget()
        self._trim_host()

    def _trim_host(self) -> None:
        """Each program has a copy of the weights on the host, which glibc would keep."""
        if self.cache:
            _native.trim_host_memory()

    def trim_if_idle(self) -> None:
        if not self.busy:
            with self.calls:
                if self.open:
                    self._trim(for_idleness=True)

    def shrink_arena_if_idle(self) -> int:
        """Returns the bytes that have gone back to the driver."""
        if not (model := self._model) or model.pooled:
            return 0
        held = self.account.usage().held
        self.trim_if_idle()
        return max(held - self.account.usage().held, 0)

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
        absence, self._evicted_at = time.monotonic() - self._evicted_at, -math.inf
        unloading.note_return(absence)
        return model

    def _unload(self, model: LoadedModel, reason: str) -> None:
        log.debug("Unloading %s: %s", self._label, reason)
        self.record.unloads += 1
        self._retire(model)

    @contextlib.contextmanager
    def model_for_retry(self) -> Iterator[tuple[LoadedModel, bool]]:
        """A leased model, and whether it is fresh. No other call gets a fresh one meanwhile."""
        current = self._model
        model = current or self._load()
        with model.leases:
            try:
                yield model, current is None
            finally:
                self._model = None if model.retired else model

    def replace_stale(self, model: LoadedModel) -> None:
        """A model that cannot be loaded again stays, for the calls that it can still serve."""
        if obstacle := self.reload_obstacle():
            raise ModelChanged(obstacle) from None
        self._retire(model)

    def _load(self) -> LoadedModel:
        if self._recipe.loads and (obstacle := self.reload_obstacle()):
            raise ModelChanged(obstacle)
        # Another thread may be freeing the last copy just now, as after an idle time.
        leaving = [model for model in list(self._retired) if not model.leases.count]
        wait_until(lambda: all(model.freed for model in leaving), _FREEING_TIME)
        unloading.make_room_to_load(self, self._recipe.source.size)
        exclusive, relief = False, unloading.Relief(self)
        while True:
            log.debug("Loading %s%s", self._label, " again" if self._recipe.loads else "")
            try:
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
            self.make_room(LONG_WAIT)
        self.account.trim()
        raise out_of_memory.explain(shortage, self.account) from shortage.error

    def shortage_in(self, model: LoadedModel, error: Exception) -> Shortage | None:
        """None if the error is stock's own. It retires a model that cannot be trusted."""
        gpu_fault.raise_if_fatal(error, self.account.device)
        if not (shortage := out_of_memory.recognise(error, self.account)):
            # A model that would not come back the same stays as it is, as it would on stock.
            if failed_step(error) in _LASTING_FAILURES and not self.reload_obstacle():
                log.debug("A library failed in %s, so its model will be loaded again", self._label)
                self._retire(model)
            return None

        size = format_size(shortage.requested) if shortage.requested else "memory"
        log.debug("%s was refused %s", self._label, size)
        self.record.shortages += 1
        # A refusal in a bind leaves the model sound. Without the guard there is no telling.
        refused = model.memory and model.memory.refusal
        if not (refused or self.account.guarded) and self.reload_obstacle():
            return dataclasses.replace(shortage, repeatable=False)
        if refused or not self.account.guarded:
            self._recipe.has_run_short = True
            self._retire(model)
        return shortage

    def _retire(self, model: LoadedModel) -> None:
        if not model.retired:
            self.record.loaded = False
        self._retired.add(model)
        if self._model is model:
            self._model = None
        model.retire()

    def make_room(self, patience: float) -> bool:
        """Whether this session's failed models have all been freed."""
        self._trim()
        unloading.trim_idle_sessions(self.account.device.index)
        others = [model for model in list(self._retired) if not model.leases.mine]
        return wait_until(lambda: all(model.freed for model in others), patience)

    def _release(self) -> None:
        if self.cache:
            self.cache.elsewhere.close()
        registry.remove(self.record)
        super()._release()
        self.cpu.close()
        self.account.close()
        self._trim_host()
        self._released = True
        if held := self.account.usage().held:
            log.info("%s stay on %s while OrtValues use them", format_size(held), self.plan.device)

    def _is_released(self) -> bool:
        return self._released

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # By then Python may have emptied the modules, and the kernel is about to free everything.
        if not (self._released or is_exiting()):
            self._release()
