"""Turns a hang into a failure that shows where every thread was."""

import contextlib
import faulthandler
import functools

SECONDS = 20


@contextlib.contextmanager
def watchdog(descriptor=2):
    """Ends the process if the block takes too long. It needs no GIL, which a deadlock may hold.

    Yields a function that restarts the clock.
    """
    start = functools.partial(
        faulthandler.dump_traceback_later, SECONDS, exit=True, file=descriptor
    )
    start()
    try:
        yield start
    finally:
        faulthandler.cancel_dump_traceback_later()
