"""This process's GPU sessions. Reading it does not import ONNX Runtime."""

import itertools
import weakref
from typing import Protocol

from ortrocm.errors import Tally
from ortrocm.memory.account import SessionAccount


class Entry(Protocol):
    @property
    def account(self) -> SessionAccount: ...

    @property
    def model_name(self) -> str: ...

    @property
    def loaded(self) -> bool: ...

    @property
    def busy(self) -> bool: ...

    last_used: float

    def trim_if_idle(self) -> None: ...

    def unloading_obstacle(self) -> str | None: ...

    def unload_if_idle(self, reason: str) -> bool: ...


cpu_fallbacks = Tally()
shortages = Tally()  # refusals, those that a second try got over included
unloads = Tally()
_serial_numbers = itertools.count(1)
_entries: "weakref.WeakValueDictionary[int, Entry]" = weakref.WeakValueDictionary()


def add(entry: Entry) -> int:
    _entries[serial := next(_serial_numbers)] = entry
    return serial


def remove(serial: int) -> None:
    _entries.pop(serial, None)


def open_sessions(device_index: int | None = None) -> dict[int, Entry]:
    """By serial number, on one GPU or on all."""
    entries = ((ref.key, ref()) for ref in _entries.valuerefs())
    return {n: e for n, e in entries if e and device_index in (e.account.device.index, None)}
