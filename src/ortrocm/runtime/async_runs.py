"""Serves run_async. ONNX Runtime's own threads would run outside the gate, with no recovery from a
shortage, and would deadlock a session that is closed under them."""

import concurrent.futures
import logging
import os
import threading
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)

_THREAD_NAME = "ortrocm-async"


class AsyncRuns:
    """One session's calls that have been accepted and have not yet reported."""

    def __init__(self) -> None:
        self._pending: set[concurrent.futures.Future[None]] = set()

    def start(self, run: Callable[[], Any], callback: Callable[..., object], data: Any) -> None:
        future = _threads.submit(_run_and_report, run, callback, data)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)

    def wait(self) -> None:
        if not threading.current_thread().name.startswith(_THREAD_NAME):  # not from a callback
            concurrent.futures.wait(self._pending.copy())


def _run_and_report(run: Callable[[], Any], callback: Callable[..., object], data: Any) -> None:
    try:
        outputs, problem = run(), ""
    except Exception as error:
        outputs, problem = [], str(error)
    try:
        callback(outputs, data, problem)
    except Exception:
        log.exception("The callback of run_async failed")


def _new_threads() -> None:
    global _threads
    _threads = concurrent.futures.ThreadPoolExecutor(thread_name_prefix=_THREAD_NAME)


_threads: concurrent.futures.ThreadPoolExecutor
_new_threads()
os.register_at_fork(after_in_child=_new_threads)
