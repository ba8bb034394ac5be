"""A session's life: calls, set_providers, close and fork. Each of them swaps the model's owner."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ortrocm import _native
from ortrocm.compiling.stats import Compiles, CompileStats
from ortrocm.errors import OrtRocmError, ProviderError
from ortrocm.hardware import hip
from ortrocm.loading.gpu_owner import GpuOwner
from ortrocm.loading.owner import Attempt, Owner
from ortrocm.memory.account import SessionAccount
from ortrocm.session.run_async import AsyncRuns

T = TypeVar("T")

_lifecycles: "weakref.WeakSet[Lifecycle]" = weakref.WeakSet()


class Lifecycle:
    account: SessionAccount | None  # still there after close(), since OrtValues may hold memory

    def __init__(self, owner: Owner) -> None:
        self._ended: tuple[type[OrtRocmError], str] | None = None
        self.has_bound = False  # a binding may hold memory on the GPU, so the session must stay
        self._compiles = Compiles()  # They outlast close(), and a move to the CPU.
        self._reset_threads()
        self._adopt(owner)
        _lifecycles.add(self)

    def call(self, attempt: Attempt[T], *arguments: Any) -> T:
        while True:
            owner = self.owner
            with owner.calls:
                if owner.open:
                    return owner.call(attempt, arguments)
            self._await_change()

    def trim(self) -> None:
        while True:
            owner = self.owner
            with owner.calls:
                if owner.open:
                    return owner.trim()
            self._await_change()

    def unload(self) -> None:
        self.check_usable()
        self.owner.unload()

    def replace(self, create: Callable[[Owner | None], Owner], only: Owner | None = None) -> None:
        """`create` is told the owner that it replaces, unless a copy of the session keeps that.

        If it raises, the session goes on as it was. With `only`, no other owner is replaced.
        """
        with self._changes, self._changing:
            self.check_usable()
            old = self.owner
            if only not in (None, old):
                return
            if leaving := len(old.users) == 1:
                old.drain()
                old.make_way()
            self._adopt(create(old if leaving else None))
            self._leave(old)
            if self._ended:  # it was closed meanwhile
                self._leave(self._detach())

    def close(self) -> None:
        # It takes no lock: a signal handler may be calling it, in the midst of any other function.
        if not (self.owner.calls.mine or self._changes.mine):
            self.async_runs.wait()
        self._ended = self._ended or (OrtRocmError, "This session is closed. Make a new one.")
        self._leave(self._detach())

    def compile_stats(self) -> CompileStats:
        programs = (model := self.owner.model) and model.programs
        return self._compiles.stats(kept=len(programs.loaded()) if programs else 0)

    def is_usable(self) -> bool:
        return not self._ended

    def check_usable(self) -> None:
        if self._ended:
            kind, message = self._ended
            raise kind(message)

    def copy(self) -> "Lifecycle":
        twin = Lifecycle(self.owner)
        twin._ended = self._ended
        return twin

    def _await_change(self) -> None:
        self.check_usable()
        with self._changing:
            self.check_usable()
            self.owner.reopen()  # it is still shut if replacing it has failed

    def _adopt(self, owner: Owner) -> None:
        owner.users.add(self)
        self.owner = owner
        if owner.compiler:
            self._compiles = owner.compiler.compiles
        self.account = owner.account if isinstance(owner, GpuOwner) else None

    def _detach(self) -> Owner:
        shut = Owner(None, self.owner.plan)
        shut.close()
        owner, self.owner = self.owner, shut
        return owner

    def _leave(self, owner: Owner) -> None:
        owner.users.discard(self)
        if not owner.users:
            owner.close()

    def _reset_threads(self) -> None:
        self._changing = threading.RLock()
        self._changes = _native.Leases()  # tells a thread whether it is itself inside `replace`
        self.async_runs = AsyncRuns()

    def _after_fork(self) -> None:
        self._reset_threads()
        self.owner.calls.forget_other_threads()
        if isinstance(self.owner, GpuOwner):
            # Destroying it would call HIP, and wait for threads that do not exist here.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._detach()))
            self._ended = ProviderError, f"Cannot use this session: {hip.FORKED}. {hip.FORK_ADVICE}"


def _after_fork() -> None:
    for lifecycle in list(_lifecycles):
        lifecycle._after_fork()


os.register_at_fork(after_in_child=_after_fork)
