"""Python that takes the caller's lock, on whichever thread it is made to run.

Stock runs no Python for a caller on another thread, so there the reentrant lock is always free.
"""

import contextlib
import gc
import logging
import threading


class _Garbage:
    """Only the collector can free it, and its finalizer leaves another for the next collection."""

    def __init__(self, lock, done):
        self.lock, self.done, self.cycle = lock, done, self

    def __del__(self):
        with self.lock:
            if not self.done.is_set():
                _Garbage(self.lock, self.done)


class _Handler(logging.Handler):
    def __init__(self, lock):
        super().__init__()
        self._callers_lock = lock

    def handle(self, record):
        """It skips the handler's own lock, with which any thread that logs could deadlock."""
        with self._callers_lock:
            return True


@contextlib.contextmanager
def _finalizers(lock):
    thresholds, done = gc.get_threshold(), threading.Event()
    gc.set_threshold(1, 2**30, 2**30)  # Nearly every allocation starts a collection of new objects.
    _Garbage(lock, done)
    try:
        yield
    finally:
        done.set()
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def _log_handler(lock):
    logger, handler = logging.getLogger("ortrocm"), _Handler(lock)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)


TAKERS = {"finalizer": _finalizers, "log handler": _log_handler}


@contextlib.contextmanager
def lock_wanted_by(taker):
    """Holds a lock during the block, which one of `TAKERS` takes whenever it runs."""
    lock = threading.RLock()
    with TAKERS[taker](lock), lock:
        yield
