"""Measures what one test uses: its GPUs, its peak memory and its compiles."""

import gc
import time
from dataclasses import dataclass

from ortrocm import _native, settings
from ortrocm.hardware.device import Device
from ortrocm.loading import registry
from ortrocm.memory import process_limit


@dataclass(frozen=True)
class Usage:
    devices: list[Device]
    peak: int | None  # Either figure is None if a session could not count it.
    compiles: int | None


class Meter:
    """Counts the sessions that are made or called from now on, and leaves the others out.

    A test is then charged alike whichever tests have run before it in its process.
    """

    def __init__(self) -> None:
        if registry.open_sessions():
            gc.collect()
        for session in registry.open_sessions().values():
            session.trim_if_idle()
        self._start = time.monotonic()
        self._earlier = {
            session.record: (session.record.compiles, session.account.usage().held)
            for session in registry.open_sessions().values()
        }
        self._orphaned = _held_by_closed_sessions()
        self._made = registry.start_recording()
        _native.restart_peak()

    def stop(self) -> Usage:
        peak = _native.restart_peak() - min(self._orphaned, _held_by_closed_sessions())
        registry.stop_recording(self._made)
        compiles = {record: record.compiles for record in self._made}
        still_open = registry.open_sessions()
        for record, (compiled, held) in self._earlier.items():
            session = still_open.get(record.serial)
            if session and session.last_used < self._start and not session.busy:
                peak -= min(held, session.account.usage().held)
            else:
                compiles[record] = record.compiles - compiled
        counted = all(record.counted for record in compiles)
        return Usage(
            sorted({record.device for record in compiles}, key=lambda device: device.index),
            max(peak, 0) if counted else None,
            # With neither the guard nor the cache, nothing is hooked into MIGraphX.
            sum(compiles.values()) if counted or settings.cache_settings({}).folder else None,
        )


def _held_by_closed_sessions() -> int:
    """An OrtValue on the GPU can outlive its session."""
    sessions = registry.open_sessions().values()
    return process_limit.held() - sum(session.account.usage().held for session in sessions)
