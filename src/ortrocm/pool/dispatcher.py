"""Gives each request to a free GPU, and to another if that one turns out to be full.

A GPU that refuses a request rests for a while, and then tries the next. While it rests it takes
only what all the others have refused, so a request fails only when every GPU has tried it.

Callers share no lock with the workers, since a signal handler may close the pool in the midst of
any call. They use only a deque and SimpleQueues, whose operations are atomic.
"""

import collections
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ortrocm.errors import OrtRocmError, OutOfMemoryError
from ortrocm.pool.replicas import Replica

log = logging.getLogger(__package__)

# A try on a full GPU delays one request. Slow tries, which load a large model, are made rarer.
_SHORTEST_REST, _LONGEST_REST, _REST_PER_SECOND_TRIED = 0.5, 30, 4
_CLOSED = "This pool is closed. Make a new one."


@dataclass(eq=False)
class Job:
    future: "Future[Any]"
    arguments: tuple[Any, ...]
    pool: object  # so that a pool with work to do is not collected
    refused_by: set["Worker"] = field(default_factory=set)
    refusal: BaseException | None = None


class _Bell:
    """Wakes one waiter. A ring that comes before the wait is kept."""

    def __init__(self) -> None:
        self._rings: queue.SimpleQueue[None] = queue.SimpleQueue()

    def ring(self) -> None:
        if self._rings.empty():
            self._rings.put(None)

    def wait(self, seconds: float | None = None) -> None:
        with contextlib.suppress(queue.Empty):
            self._rings.get(timeout=seconds)


class Worker(threading.Thread):
    def __init__(self, replica: Replica, work: Callable[["Worker"], None]) -> None:
        super().__init__(target=work, args=(self,), name="ortrocm-pool", daemon=True)
        self.replica, self.bell = replica, _Bell()
        self.completed, self.busy, self.has_warned = 0, False, False
        self.rests_until = 0.0 if replica.session else time.monotonic() + _SHORTEST_REST

    @property
    def session(self) -> Any:
        return self.replica.session


class Dispatcher:
    def __init__(self, replicas: Sequence[Replica], max_pending: int | None) -> None:
        self._queued: collections.deque[Job] = collections.deque()
        self._refused: list[Job] = []  # by some GPUs; they go before those that are queued
        self._max_pending, self._room = max_pending, _Bell()
        self._callers = threading.RLock()  # one at a time waits for room
        self._choosing = threading.Lock()  # among the workers alone
        self._closed = self._finished = False
        self.workers = [Worker(replica, self._work) for replica in replicas]
        for worker in self.workers:
            worker.start()

    def in_worker(self) -> bool:
        return threading.current_thread() in self.workers

    def submit(self, job: Job) -> None:
        if self._max_pending and not self.in_worker():  # a future's callback would wait for itself
            with self._callers:
                while len(self._queued) >= self._max_pending and not self._closed:
                    self._room.wait()
                self._queue(job)
        else:
            self._queue(job)

    def close(self, *, cancel: bool = False) -> None:
        self._closed = True
        with contextlib.suppress(IndexError):
            while cancel:
                future = self._queued.popleft().future
                future.cancel()
                future.set_running_or_notify_cancel()  # or concurrent.futures.wait never ends
        self._room.ring()
        self._wake_workers()
        if not self.in_worker():  # a future's callback must not wait for itself
            for worker in self.workers:
                worker.join()

    def _queue(self, job: Job) -> None:
        if self._closed:
            raise OrtRocmError(_CLOSED)
        self._queued.append(job)
        try:
            if self._closed:  # just now, so the workers may have left
                with contextlib.suppress(ValueError):  # that one has taken it
                    self._queued.remove(job)
                    raise OrtRocmError(_CLOSED)
        finally:
            self._wake_workers()

    def _wake_workers(self) -> None:
        for worker in self.workers:
            worker.bell.ring()

    def _work(self, worker: Worker) -> None:
        while job := self._next_job(worker):
            if job.refused_by or job.future.set_running_or_notify_cancel():
                try:
                    self._serve(worker, job)
                except BaseException:  # a future lets through its callback's SystemExit
                    log.exception("A callback of a pool's future has failed")
            del job
        if worker.session:
            worker.session.close()

    def _next_job(self, worker: Worker) -> Job | None:
        while True:
            with self._choosing:
                now, closed = time.monotonic(), self._closed  # closed first: see _queue
                job = None if self._finished else self._choose(worker, now)
                worker.busy = job is not None
                if job:
                    return job
                waiting = bool(self._queued or self._refused)
                # A job that is running may yet be passed on, so all workers leave together.
                self._finished |= closed and not (waiting or any(w.busy for w in self.workers))
            if self._finished:
                self._wake_workers()
                return None
            rest = worker.rests_until - now
            worker.bell.wait(rest if waiting and rest > 0 else None)

    def _choose(self, worker: Worker, now: float) -> Job | None:
        ready = {each for each in self.workers if each.rests_until <= now}
        for job in self._refused:
            if worker not in job.refused_by and (worker in ready or ready <= job.refused_by):
                self._refused.remove(job)
                return job
        if worker in ready or not ready:
            with contextlib.suppress(IndexError):
                job = self._queued.popleft()
                self._room.ring()
                return job
        return None

    def _serve(self, worker: Worker, job: Job) -> None:
        start = time.monotonic()
        try:
            outputs = worker.replica.opened().run(*job.arguments)
        except BaseException as error:
            # ortrocm's errors are about this GPU or its session; ONNX Runtime's, about the request.
            if isinstance(error, OrtRocmError) or not worker.session:
                self._pass_on(worker, job, error, time.monotonic() - start)
            else:
                job.future.set_exception(error)
            del job  # the error's traceback would otherwise keep itself, and the pool, alive
        else:
            worker.completed += 1
            if worker.rests_until:
                log.debug("%s serves the pool again", worker.session.plan.device)
                worker.rests_until = 0
            job.future.set_result(outputs)

    def _pass_on(self, worker: Worker, job: Job, error: BaseException, seconds: float) -> None:
        is_shortage = isinstance(error, OutOfMemoryError)
        # A shortage comes and goes. Any other cause lasts, so it is worth one warning.
        level = logging.DEBUG if is_shortage or worker.has_warned else logging.WARNING
        worker.has_warned |= not is_shortage
        log.log(level, "A GPU of the pool has refused a request. %s", str(error))
        if not job.refusal or (is_shortage and not isinstance(job.refusal, OutOfMemoryError)):
            job.refusal = error
        rest = min(max(_REST_PER_SECOND_TRIED * seconds, _SHORTEST_REST), _LONGEST_REST)
        with self._choosing:
            job.refused_by.add(worker)
            worker.rests_until = time.monotonic() + rest
            if hopeless := len(job.refused_by) == len(self.workers):
                for each in self.workers:  # the fault is the request's, or all GPUs' alike
                    each.rests_until = 0
            else:
                self._refused.append(job)
        self._wake_workers()
        if hopeless:
            job.future.set_exception(job.refusal)
