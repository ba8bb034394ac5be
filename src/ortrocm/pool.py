"""One model on many GPUs."""

import collections
import contextlib
import logging
import os
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

from ortrocm import settings
from ortrocm.errors import OrtRocmError, ProviderError
from ortrocm.hardware import hip
from ortrocm.hardware.device import Device
from ortrocm.providers.options import normalised
from ortrocm.session import session_class
from ortrocm.sharing.admission import candidates

log = logging.getLogger(__name__)
T = TypeVar("T")

# How far `map` reads ahead. The others stay busy while a GPU this many times slower works.
_AHEAD_PER_SESSION = 8


@dataclass(frozen=True)
class _Job:
    future: "Future[Any]"
    arguments: tuple[Any, ...]
    pool: "SessionPool"  # so that a pool with work to do is not collected


class SessionPool:
    """One session on each discrete GPU, or on each of `devices`. A request goes to a free one.

    It takes the arguments of InferenceSession, except `device`.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        devices: Iterable[int | str | Device] | None = None,
        **kwargs: Any,
    ) -> None:
        if "device" in kwargs or isinstance(devices, str | int | Device):
            raise TypeError("SessionPool takes a list of GPUs, like devices=[0, 1].")
        chosen: list[Any] = [g.device for g in candidates()] if devices is None else list(devices)
        if not chosen and devices is not None:
            raise ValueError("devices is empty. Name a GPU, or pass None for all of them.")
        if devices is None and len(chosen) > 1:
            _remark_on_device_settings(providers, provider_options)
        arguments = (path_or_bytes, sess_options, providers, provider_options)
        sessions = _open_sessions(arguments, kwargs, chosen or [None])

        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._workers = [_Worker(session, self._jobs) for session in sessions]
        self._lock = threading.RLock()
        self._closed = False
        self._pid = os.getpid()
        # This also runs at exit, where finishing a long queue would make Ctrl-C seem to hang.
        self._abandon = weakref.finalize(self, _abandon, self._jobs, self._workers, self._pid)

    def run(self, output_names: Any, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        self._refuse_to_wait_in_a_worker()
        future = self.submit(output_names, input_feed, run_options)
        try:
            return future.result()
        finally:
            future.cancel()
            del future  # an error's traceback would otherwise keep itself, and the pool, alive

    def submit(
        self, output_names: Any, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> "Future[Any]":
        """Queues a run. Leave the input arrays unchanged until it is done."""
        if os.getpid() != self._pid:
            raise ProviderError(f"A pool cannot be used in a forked child. {hip.FORK_ADVICE}")
        job = _Job(Future(), (output_names, dict(input_feed), run_options), self)
        with self._lock:
            if self._closed:
                raise OrtRocmError("This pool is closed. Make a new one.")
            self._jobs.put(job)
        return job.future

    def map(
        self, output_names: Any, input_feeds: Iterable[Mapping[str, Any]], run_options: Any = None
    ) -> Iterator[Any]:
        """Yields each feed's outputs in order, reading only a few feeds ahead."""
        self._refuse_to_wait_in_a_worker()
        pending: collections.deque[Future[Any]] = collections.deque()
        most = _AHEAD_PER_SESSION * len(self._workers)
        try:
            for future in self._submitted(output_names, input_feeds, run_options):
                pending.append(future)
                while pending and (len(pending) >= most or pending[0].done()):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()

    def close(self) -> None:
        """Finishes what was submitted, then gives all memory back."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            self._closed = True
        try:
            _stop(self._jobs, self._workers)
        except BaseException:  # Ctrl-C
            self._abandon()
            raise

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._closed = True
            self._abandon()
        self.close()

    def _refuse_to_wait_in_a_worker(self) -> None:
        if threading.current_thread() in self._workers:
            raise OrtRocmError("A future's callback cannot wait for its own pool. Use submit().")

    def _submitted(
        self, output_names: Any, feeds: Iterable[Mapping[str, Any]], run_options: Any
    ) -> "Iterator[Future[Any]]":
        """An error in reading the feeds takes its turn after the results before it."""
        try:
            for feed in feeds:
                # A generator may refill its arrays for the next feed while this one waits.
                copied = {k: v.copy() if hasattr(v, "copy") else v for k, v in feed.items()}
                yield self.submit(output_names, copied, run_options)
        except Exception as error:
            failed: Future[Any] = Future()
            failed.set_exception(error)
            yield failed


class _Worker(threading.Thread):
    def __init__(self, session: Any, jobs: "queue.SimpleQueue[_Job | None]") -> None:
        super().__init__(name="ortrocm-pool", daemon=True)
        self.session, self.completed, self._jobs = session, 0, jobs
        self.start()

    def run(self) -> None:
        with self.session:
            while job := self._jobs.get():
                if job.future.set_running_or_notify_cancel():
                    self._serve(job)
                del job

    def _serve(self, job: _Job) -> None:
        try:
            outputs = self.session.run(*job.arguments)
        except BaseException as error:
            job.future.set_exception(error)
            del job
        else:
            self.completed += 1
            job.future.set_result(outputs)


def _remark_on_device_settings(providers: Any, provider_options: Any) -> None:
    session_class(required=True)
    options = {
        k: v for each in normalised(providers, provider_options).values() for k, v in each.items()
    }
    wanted = settings.session_settings(settings.Keywords(memory_limit="none"), options)
    if wanted.names_device:
        log.warning(
            "%s does not apply to a pool, which takes every GPU. Pass devices=[...] for fewer.",
            wanted.device_setting,
        )


def _open_sessions(arguments: tuple[Any, ...], kwargs: Any, devices: list[Any]) -> list[Any]:
    session_type = session_class(required=True)
    with contextlib.ExitStack() as on_failure:
        sessions = [on_failure.enter_context(session_type(*arguments, device=devices[0], **kwargs))]
        # One session on the CPU is enough, and among GPUs it would only take work from them.
        for device in devices[1:] if sessions[0].plan.device else ():
            session = session_type(*arguments, **{**kwargs, "device": device, "require_gpu": True})
            sessions.append(on_failure.enter_context(session))
        on_failure.pop_all()
    return sessions


def _stop(jobs: "queue.SimpleQueue[_Job | None]", workers: list[_Worker]) -> None:
    for _ in workers:
        jobs.put(None)
    if threading.current_thread() not in workers:  # a future's callback must not wait for itself
        for worker in workers:
            worker.join()


def _abandon(jobs: "queue.SimpleQueue[_Job | None]", workers: list[_Worker], pid: int) -> None:
    if os.getpid() != pid:
        return
    with contextlib.suppress(queue.Empty):
        while True:
            if job := jobs.get_nowait():
                job.future.cancel()
                job.future.set_running_or_notify_cancel()  # or concurrent.futures.wait never ends
    _stop(jobs, workers)
