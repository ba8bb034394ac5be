"""Serves run_async. ONNX Runtime's own threads would run with no lease on the model."""

import collections
import copy
import logging
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy

log = logging.getLogger(__name__)

_Job = tuple[Callable[[], Any], Callable[..., object], Any]


class AsyncRuns:
    """One session's queue, served in order by threads that last for as long as it has work."""

    def __init__(self) -> None:
        self._jobs: collections.deque[_Job] = collections.deque()
        # A thread serves while it holds one of these. The caller's thread never takes any, so
        # Ctrl-C cannot leave one held.
        self._seats: list[threading.Lock] = []
        self._this_thread = threading.local()

    def start(self, job: _Job, threads: int) -> None:
        self._seats += [threading.Lock() for _ in range(threads - len(self._seats))]
        self._jobs.append(job)
        if not all(seat.locked() for seat in self._seats):
            try:
                threading.Thread(target=self._serve, name="ortrocm-async").start()
            except RuntimeError:  # Python is shutting down, or the process may have no more threads
                self._serve()

    def wait(self) -> None:
        if getattr(self._this_thread, "serves", False):  # a callback must not wait for itself
            return
        self._serve()  # in case Ctrl-C came between a job and its thread
        while self._jobs or any(seat.locked() for seat in self._seats):
            time.sleep(0.0005)

    def _serve(self) -> None:
        while self._jobs and (seat := next((s for s in self._seats if s.acquire(False)), None)):
            self._this_thread.serves = True
            try:
                while job := self._next_job():
                    _run_and_report(*job)
                    del job  # it may be the last reference to the session
            finally:
                self._this_thread.serves = False
                seat.release()

    def _next_job(self) -> _Job | None:
        try:
            return self._jobs.popleft()
        except IndexError:
            return None


def as_stock_takes(feed: Mapping[str, Any]) -> dict[str, Any]:
    """Stock reads a contiguous array of numbers in place. All else it copies before it returns."""
    return {name: _snapshot(value) for name, value in feed.items()}


def _snapshot(value: Any) -> Any:
    if isinstance(value, numpy.ndarray):
        in_place = value.flags.c_contiguous and value.dtype.kind not in "OSU"
        return value.view() if in_place else value.copy()
    if isinstance(value, list):
        return [
            item.copy() if isinstance(item, numpy.ndarray) else _snapshot(item) for item in value
        ]
    return copy.copy(value) if isinstance(value, dict) else value


def _run_and_report(run: Callable[[], Any], callback: Callable[..., object], data: Any) -> None:
    try:
        outputs, problem = run(), ""
    except Exception as error:
        outputs, problem = [], str(error)
    try:
        callback(outputs, data, problem)
    except (Exception, SystemExit):
        log.exception("The callback of run_async failed")
