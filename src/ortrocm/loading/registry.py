"""This process's GPU sessions. Reading it does not import ONNX Runtime."""

import itertools
import weakref
from dataclasses import replace
from typing import Protocol

from ortrocm.compiling.stats import Compiles
from ortrocm.errors import Tally
from ortrocm.memory.account import SessionAccount
from ortrocm.sharing.listing import Row


class Entry(Protocol):
    @property
    def account(self) -> SessionAccount: ...

    @property
    def model_name(self) -> str: ...

    @property
    def loaded(self) -> bool: ...

    @property
    def busy(self) -> bool: ...

    @property
    def compiling(self) -> bool: ...

    last_used: float
    record: "Record"

    def trim_if_idle(self) -> None: ...

    def shrink_arena_if_idle(self) -> int: ...

    def unloading_obstacle(self) -> str | None: ...

    def unload_if_idle(self, reason: str) -> bool: ...


class Record:
    """What `ortrocm devices` and metrics show of a session. Setting a field publishes it."""

    loaded = False
    shortages = 0  # refusals, those that a second try got over included
    unloads = 0
    compiles = 0
    compile_milliseconds = loads = padded_runs = cpu_runs = 0

    def __init__(self, serial: int, entry: Entry) -> None:
        account = entry.account
        self.serial, self.device_index = serial, account.device.index
        self.device, self.counted = account.device, account.guarded
        self._holding = account.admission.holding
        cap, booked = account.cap or 0, account.admission.booked
        self._row = Row(serial, cap, booked, counted=account.guarded, name=entry.model_name)
        self._publish()

    def __setattr__(self, name: str, value: object) -> None:
        changed = name in _PUBLISHED and getattr(self, name) != value
        super().__setattr__(name, value)
        if changed:
            self._publish()

    def show_compiles(self, spent: Compiles) -> None:
        vars(self).update(
            compiles=spent.count,
            compile_milliseconds=round(1000 * spent.seconds),
            loads=spent.loads,
            padded_runs=spent.padded_runs,
            cpu_runs=spent.cpu_runs,
        )
        self._publish()

    def _publish(self) -> None:
        if self._holding:
            self._holding.show(replace(self._row, **{n: getattr(self, n) for n in _PUBLISHED}))


_PUBLISHED = (
    "loaded",
    "shortages",
    "unloads",
    "compiles",
    "compile_milliseconds",
    "loads",
    "padded_runs",
    "cpu_runs",
)

cpu_fallbacks = Tally()
_recordings: dict[int, list[Record]] = {}
_serial_numbers = itertools.count(1)
_entries: "dict[int, weakref.WeakValueDictionary[int, Entry]]" = {}  # by device index, then serial


def add(entry: Entry) -> Record:
    record = Record(next(_serial_numbers), entry)
    on_device = _entries.setdefault(record.device_index, weakref.WeakValueDictionary())
    on_device[record.serial] = entry
    for recording in _recordings.copy().values():
        recording.append(record)
    return record


def start_recording() -> list[Record]:
    """A list that gets each new session's record, which stays readable after the session ends."""
    recording: list[Record] = []
    _recordings[id(recording)] = recording
    return recording


def stop_recording(recording: list[Record]) -> None:
    del _recordings[id(recording)]


def remove(record: Record) -> None:
    _entries[record.device_index].pop(record.serial, None)


def devices_in_use() -> set[int]:
    return {index for index, on_device in _entries.copy().items() if on_device}


def open_sessions(device_index: int | None = None) -> dict[int, Entry]:
    """By serial number, on one GPU or on all."""
    chosen = (each for i, each in _entries.copy().items() if device_index in (i, None))
    entries = ((ref.key, ref()) for each in chosen for ref in each.valuerefs())
    return {serial: entry for serial, entry in entries if entry}
