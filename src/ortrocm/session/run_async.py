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

_MOST_SEATLESS = 64  # Of one session. Each of them is a thread.
_this_thread = threading.local()

_Job = tuple[Callable[[], Any], Callable[..., object], Any]


class AsyncRuns:
    """One session's queue, served in order by threads that last for as long as it has work."""

    def __init__(self) -> None:
        self._jobs: collections.deque[_Job] = collections.deque()
        # A thread serves while it holds one of these. The caller's thread never takes any, so
        # Ctrl-C cannot leave one held.
        self._seats: list[threading.Lock] = []
        self._seatless: set[int] = set()  # threads whose last job waits for a compile

    def start(self, job: _Job, threads: int) -> None:
        self._seats += [threading.Lock() for _ in range(threads - len(self._seats))]
        self._jobs.append(job)
        self._fill_a_seat()

    def wait(self) -> None:
        if self in _seats_taken():  # a callback must not wait for itself
            return
        self._serve()  # in case Ctrl-C came between a job and its thread
        while self._jobs or any(seat.locked() for seat in self._seats) or self._seatless:
            time.sleep(0.0005)

    def _fill_a_seat(self) -> None:
        if not all(seat.locked() for seat in self._seats):
            try:
                threading.Thread(target=self._serve, name="ortrocm-async").start()
            except RuntimeError:  # Python is shutting down, or the process may have no more threads
                self._serve()

    def _give_up_seat(self) -> None:
        if len(self._seats) == 1:  # Stock's replies then come in order, on which programs may rely.
            return
        if (seat := _seats_taken()[self]) and len(self._seatless) < _MOST_SEATLESS:
            self._seatless.add(threading.get_ident())
            _seats_taken()[self] = None
            seat.release()
            if self._jobs:
                self._fill_a_seat()

    def _serve(self) -> None:
        taken = _seats_taken()
        if self in taken:  # It has no thread to pass its seat to, and goes on after its own job.
            return
        while self._jobs and (seat := next((s for s in self._seats if s.acquire(False)), None)):
            taken[self] = seat
            try:
                while taken[self] and (job := self._next_job()):
                    _run_and_report(*job)
                    del job  # it may be the last reference to the session
            finally:
                if taken.pop(self):
                    seat.release()
                self._seatless.discard(threading.get_ident())

    def _next_job(self) -> _Job | None:
        try:
            return self._jobs.popleft()
        except IndexError:
            return None


def give_up_seat() -> None:
    """For a run that is about to wait long. If it is a job, the jobs behind it go ahead."""
    for runs in list(_seats_taken()):
        runs._give_up_seat()


def _seats_taken() -> "dict[AsyncRuns, threading.Lock | None]":
    """The queues that this thread serves."""
    taken: dict[AsyncRuns, threading.Lock | None] = vars(_this_thread).setdefault("taken", {})
    return taken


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
