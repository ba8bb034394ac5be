"""Compiles that go on in a child process, whether or not anybody waits for them.

A task is a generator that never sleeps. Those who wait advance all tasks on their own threads, so
no caller waits for Python on a thread of ours. One does it when nobody waits.
"""

import _thread
import atexit
import ctypes
import functools
import os
import time
from collections.abc import Callable, Generator

from ortrocm import _native, postponed_log
from ortrocm.compiling import waiting
from ortrocm.compiling.child import MemoryFile

_TICK, _LONGEST_STEP = 0.05, 10  # seconds

_pending: list["Task"] = []  # In the order of their arrival, which is that of their turns.
# Whoever takes this out advances the tasks. gevent's lock would switch greenlets on a mere try.
_free_baton = [object()]
_has_thread = False


class Task:
    """With neither a `program` nor a `failure` in the end, the provider's own call must get it."""

    def __init__(self, steps: Callable[["Task"], Generator[None, None, None]]) -> None:
        self._steps = steps(self)
        self._cancelled = False
        self.done = False
        self.waiters: set[object] = set()
        self.process: _native.CompilingProcess | None = None
        self.program: MemoryFile | None = None
        self.is_sound = True  # Whether the program is the very one that its key names.
        self.failure: str | None = None

    def start_once(self, tasks: "dict[str, Task]", key: str) -> "Task":
        """Lists and queues this task, unless another thread has listed one. Returns the winner."""
        winner = self

        def start() -> None:
            nonlocal winner
            if (winner := tasks.setdefault(key, self)) is self:
                _pending.append(self)
            else:
                self._steps.close()  # It refers to this task, and to a copy of the model.

        _native.call_undisturbed(start)
        return winner

    def wait(self, sleep: Callable[[float], None], gives_up: Callable[[], object]) -> None:
        """It ends when the task is done, or when `gives_up` returns true or raises."""
        pauses = waiting.pauses()
        try:
            self.waiters.add(pauses)
            _advance()
            while not (self.done or gives_up()):
                sleep(next(pauses))
                _advance()
        finally:
            self.waiters.discard(pauses)
            leave_to_a_thread()

    def cancel(self) -> None:
        self._cancelled = True
        if process := self.process:
            process.stop()
        if not self.done:
            _native.call_undisturbed(functools.partial(_step_all, [self]))
            leave_to_a_thread()

    def _step(self) -> None:
        goes_on = False
        try:
            if self._cancelled:
                self._steps.close()
            else:
                goes_on = next(self._steps, self) is None
        finally:
            if not goes_on:
                self.done, self.process = True, None
                _pending.remove(self)


def _advance() -> None:
    _native.call_undisturbed(functools.partial(_step_all, _pending))
    postponed_log.flush()


def _step_all(tasks: list[Task]) -> None:
    try:
        baton = _free_baton.pop()
    except IndexError:
        return
    try:
        for task in list(tasks):
            if task in _pending:
                task._step()
    finally:
        _free_baton.append(baton)


def leave_to_a_thread() -> None:
    """Thread.start would wait for the new thread. Under gevent this makes a greenlet."""
    global _has_thread
    if _pending and not _has_thread:
        _has_thread = True
        try:
            _thread.start_new_thread(_look_after, ())
        except RuntimeError:  # With no thread to be had, the next run that waits takes over.
            _has_thread = False


def _look_after() -> None:
    global _has_thread
    try:
        while _pending:
            time.sleep(_TICK)
            _native.call_undisturbed(functools.partial(_step_all, _pending))
    finally:
        _has_thread = False
        leave_to_a_thread()  # A task may have come just now.


@atexit.register
def _cancel_all() -> None:
    """Python would end the thread in the midst of a step, which may be a store."""
    for task in list(_pending):
        task.cancel()
    deadline = time.monotonic() + _LONGEST_STEP
    while _has_thread and time.monotonic() < deadline:
        time.sleep(_TICK)


def _after_fork() -> None:
    global _has_thread
    _has_thread = False
    # Ending a task here would remove the parent's lock from the cache.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_pending)))
    _pending.clear()


os.register_at_fork(after_in_child=_after_fork)
