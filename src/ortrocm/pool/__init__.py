"""One model on many GPUs."""

import numbers
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from ortrocm.errors import OrtRocmError, ProviderError
from ortrocm.hardware import hip
from ortrocm.hardware.device import Device
from ortrocm.memory.plan import MemoryUsage
from ortrocm.pool.dispatcher import Dispatcher, Job, Worker
from ortrocm.pool.ordered import results_in_order
from ortrocm.pool.replicas import open_replicas

T = TypeVar("T")

# How far `map` reads ahead. The others stay busy while a GPU this many times slower works.
_AHEAD_PER_SESSION = 8


class SessionPool:
    """One session on each discrete GPU, or on each of `devices`. A request goes to a free one.

    A GPU that is full passes its requests on to the others. With `max_pending`, a new request waits
    while that many are queued. It also takes the arguments of InferenceSession, except `device`.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        devices: Iterable[int | str | Device] | None = None,
        max_pending: int | None = None,
        **kwargs: Any,
    ) -> None:
        if "device" in kwargs or isinstance(devices, str | int | Device):
            raise TypeError("SessionPool takes a list of GPUs, like devices=[0, 1].")
        _check_max_pending(max_pending)
        kwargs.update(providers=providers, provider_options=provider_options)
        replicas = open_replicas(path_or_bytes, sess_options, kwargs, devices)
        self._pid = os.getpid()
        self._dispatcher = Dispatcher(replicas, max_pending)
        # This also runs at exit, where finishing a long queue would make Ctrl-C seem to hang.
        self._abandon = weakref.finalize(self, _abandon, self._dispatcher, self._pid)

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
        job = Job(Future(), (output_names, dict(input_feed), run_options), self)
        self._dispatcher.submit(job)
        return job.future

    def map(
        self, output_names: Any, input_feeds: Iterable[Mapping[str, Any]], run_options: Any = None
    ) -> Iterator[Any]:
        """Yields each feed's outputs in order. A thread reads the feeds, only a few ahead."""
        self._refuse_to_wait_in_a_worker()

        def submit(feed: Mapping[str, Any]) -> "Future[Any]":
            # A generator may refill its arrays for the next feed while this one waits.
            copied = {k: v.copy() if hasattr(v, "copy") else v for k, v in feed.items()}
            return self.submit(output_names, copied, run_options)

        ahead = _AHEAD_PER_SESSION * len(self._dispatcher.workers)
        yield from results_in_order(submit, iter(input_feeds), ahead)

    def warm(self, *shapes: Mapping[str, Sequence[int]]) -> None:
        """InferenceSession.warm, on each GPU that has a session. GPUs of one kind compile once."""
        for worker in self._workers:
            worker.session.warm(*shapes)

    def get_inputs(self) -> Any:
        return self._workers[0].session.get_inputs()

    def get_outputs(self) -> Any:
        return self._workers[0].session.get_outputs()

    def memory_usage(self) -> MemoryUsage:
        """What the sessions hold now, and the sum of their peaks."""
        each = [worker.session.memory_usage() for worker in self._workers]
        return MemoryUsage(sum(usage.held for usage in each), sum(usage.peak for usage in each))

    def trim(self) -> None:
        """Gives cached memory back on every GPU. The weights stay."""
        for worker in self._workers:
            worker.session.trim()

    def close(self) -> None:
        """Finishes what was submitted, then gives all memory back."""
        if os.getpid() != self._pid:
            return
        try:
            self._dispatcher.close()
        except BaseException:  # Ctrl-C
            self._abandon()
            raise

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind:
            self._abandon()
        self.close()

    @property
    def _workers(self) -> list[Worker]:
        """Those whose GPU has had room for a session. There is always one."""
        return [worker for worker in self._dispatcher.workers if worker.session]

    def _refuse_to_wait_in_a_worker(self) -> None:
        if self._dispatcher.in_worker():
            raise OrtRocmError("A future's callback cannot wait for its own pool. Use submit().")


def _check_max_pending(value: object) -> None:
    if value is None:
        return
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"max_pending must be a whole number of requests, not {value!r}.")
    if int(value) < 1:
        raise ValueError(f"max_pending={value} must be 1 or more. Pass None for no bound.")


def _abandon(dispatcher: Dispatcher, pid: int) -> None:
    if os.getpid() == pid:
        dispatcher.close(cancel=True)
