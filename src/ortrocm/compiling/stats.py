"""What a session has spent on MIGraphX's programs."""

import _thread
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ortrocm import _native, postponed_log
from ortrocm.hardware import hip

_PUBLISHING_DELAY = 1  # In seconds. Publishing writes to a file, which a run must not wait for.


@dataclass(frozen=True)
class CompileStats:
    """A session's totals. They are all 0 on a provider that does not compile."""

    compiles: int = 0  # Those that have begun, even if they failed.
    loads: int = 0  # Programs that were read from the cache on disk.
    seconds: float = 0.0  # The length of the compiles that have ended.
    kept: int = 0  # The programs that are on the GPU now.
    padded_runs: int = 0  # Runs that the program of another shape has served.
    cpu_runs: int = 0  # Runs that the CPU has answered while their program was not ready.


@dataclass
class Compiles:
    """The counters behind CompileStats. They last through a session's reloads."""

    count: int = 0
    running: int = 0  # those of them that have not ended
    seconds: float = 0
    loads: int = 0  # from the cache on disk
    load_seconds: float = 0
    padded_runs: int = 0
    cpu_runs: int = 0
    not_stored: str | None = None  # why a program was left out of the cache, if any was
    keys: set[str] = field(default_factory=set)  # of all programs that it has had
    on_change: Callable[["Compiles"], object] | None = None
    _is_due: bool = False

    def publish(self) -> None:
        self._is_due = False
        if self.on_change:
            self.on_change(self)

    def publish_soon(self) -> None:
        if self._is_due:
            return
        self._is_due = True
        if postponed_log.has_greenlets():
            # Against a native thread, gevent's lock on the ledger would switch within a provider.
            _thread.start_new_thread(self._sleep_and_publish, ())
        else:
            _native.call_later(hip.library(), _PUBLISHING_DELAY, self.publish)

    def _sleep_and_publish(self) -> None:
        time.sleep(_PUBLISHING_DELAY)
        self.publish()

    def stats(self, kept: int) -> CompileStats:
        runs = self.padded_runs, self.cpu_runs
        return CompileStats(self.count, self.loads, float(self.seconds), kept, *runs)
