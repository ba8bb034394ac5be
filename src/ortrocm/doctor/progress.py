"""Shows on stderr what the doctor is waiting for."""

import collections
import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from ortrocm.doctor.child import Progress

_LOG_SECONDS = 60
_FIRST = "Trying small models"


@contextlib.contextmanager
def shown() -> Iterator[Progress]:
    """A terminal gets a spinner. A log gets a line each minute, so that CI sees that it lives."""
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        with _logged() as show:
            yield show
        return
    text = progress.TextColumn("{task.description}", markup=False)
    columns = progress.SpinnerColumn(), text, progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=console, transient=True) as spinner:
        console.show_cursor()  # After a kill nobody would.
        task = spinner.add_task(_FIRST, total=None)
        yield lambda activity: spinner.update(task, description=activity)


@contextlib.contextmanager
def _logged() -> Iterator[Progress]:
    start, ended, activities = time.monotonic(), threading.Event(), collections.deque([_FIRST], 1)

    def log() -> None:
        while not ended.wait(_LOG_SECONDS):
            sys.stderr.write(f"ortrocm: after {time.monotonic() - start:.0f} s: {activities[0]}\n")
            sys.stderr.flush()

    thread = threading.Thread(target=log, daemon=True)
    thread.start()
    try:
        yield activities.append
    finally:
        ended.set()
        thread.join()
