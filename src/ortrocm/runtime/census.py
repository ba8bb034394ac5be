"""This process's GPU sessions and their mishaps. Reading it does not import ONNX Runtime."""

import itertools
import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ortrocm.runtime.gpu_session import GpuSession


class Tally:
    count = 0
    last = ""

    def add(self, message: str) -> None:
        self.count += 1
        self.last = message


cpu_fallbacks = Tally()
out_of_memory_errors = Tally()
serial_numbers = itertools.count(1)
by_serial: "weakref.WeakValueDictionary[int, GpuSession]" = weakref.WeakValueDictionary()


def open_sessions() -> "list[GpuSession]":
    return [session for ref in by_serial.valuerefs() if (session := ref())]
