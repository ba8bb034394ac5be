"""Results in the order of their feeds, each as soon as it is due.

Asking a live source for its next feed can block for good, while a result is ready. So a thread
reads the feeds, and the caller waits only for results.
"""

import contextvars
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

# Seconds to wait for a reader that is inside the caller's iterator, which may never return.
_PARTING_WAIT = 0.1


def results_in_order(
    submit: "Callable[[Any], Future[Any]]", feeds: Iterator[Any], ahead: int
) -> Iterator[Any]:
    """At most `ahead` feeds have been read whose results have not been taken."""
    futures: queue.SimpleQueue[Future[Any] | None] = queue.SimpleQueue()
    permits: queue.SimpleQueue[None] = queue.SimpleQueue()
    stopped = False

    def read() -> None:
        try:
            for count, feed in enumerate(feeds, 1):
                if stopped:
                    break
                futures.put(submit(feed))
                if count >= ahead and not stopped:
                    permits.get()
                if stopped:
                    break
        except BaseException as error:  # it takes its turn after the results before it
            failed: Future[Any] = Future()
            failed.set_exception(error)
            futures.put(failed)
        futures.put(None)

    context = contextvars.copy_context()
    reader = threading.Thread(target=context.run, args=(read,), name="ortrocm-map", daemon=True)
    reader.start()
    future = None
    try:
        while future := futures.get():
            yield future.result()
            permits.put(None)
    finally:
        stopped = True
        permits.put(None)
        while future or not futures.empty():
            if future:
                future.cancel()
            future = None if futures.empty() else futures.get()
        if reader is not threading.current_thread():  # the collector can run on any thread
            reader.join(_PARTING_WAIT)
