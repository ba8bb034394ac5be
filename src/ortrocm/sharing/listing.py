"""The file in which a process lists its models on one GPU. docs/multi-gpu.md gives the format.

It is for reports alone, and no booking depends on it.
"""

import struct
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ortrocm.sharing.claim import Claim
from ortrocm.sizes import format_size
from ortrocm.text import printable

SUFFIX = ".models"
LARGEST_FILE = 2**25
_MAGIC = b"ortrocm-models2\n"
_HEADER = struct.Struct("<16s3Q32s248s")
_ROW = struct.Struct("<7Q2?262s4Q")
# The first format, which 0.1 writes, lacks the last four numbers.
_ROWS = {_MAGIC: _ROW, b"ortrocm-models1\n": struct.Struct("<7Q2?262s")}
HELD_SIZE = 8  # a row opens with the bytes held, which the allocator writes
_MOST_NAMED = 4


@dataclass(frozen=True)
class Row:
    """One session. A free row has the serial number 0."""

    serial: int = 0
    limit: int = 0  # its own; 0 for none
    reserved: int = 0
    shortages: int = 0
    unloads: int = 0
    compiles: int = 0
    loaded: bool = False
    counted: bool = False  # all that it takes is in its bytes held
    name: str = ""
    # These are None in a row of the first format.
    compile_milliseconds: int | None = None
    loads: int | None = None
    padded_runs: int | None = None
    cpu_runs: int | None = None


@dataclass(frozen=True)
class Model:
    """A row as others read it."""

    gpu: str
    pid_namespace: int
    pid: int
    program: str
    row: Row
    held: int | None  # None without the guard
    limit: int | None  # the lower of its own and its process's

    @property
    def process(self) -> tuple[int, int]:
        return self.pid_namespace, self.pid


def label(name: str, serial: int) -> str:
    return printable(name) or f"session {serial}"


def summaries(models: Iterable[Model]) -> dict[tuple[int, int], str]:
    """The largest models of each process, for an error's text."""
    by_process = defaultdict(list)
    for model in sorted(models, key=lambda model: model.held or 0, reverse=True):
        if model.held:
            name = label(model.row.name, model.row.serial)
            by_process[model.process].append(f"{name} {format_size(model.held)}")
    for names in by_process.values():
        if len(names) > _MOST_NAMED:
            names[_MOST_NAMED:] = [f"{len(names) - _MOST_NAMED} more"]
    return {process: f" ({', '.join(names)})" for process, names in by_process.items()}


def offset_of(position: int) -> int:
    return _HEADER.size + position * _ROW.size


def encode_header(owner: Claim, process_limit: int) -> bytes:
    texts = _bytes(owner.gpu), _bytes(owner.program)
    return _HEADER.pack(_MAGIC, *owner.process, process_limit, *texts)


def encode_row(row: Row) -> bytes:
    """All that follows the bytes held."""
    fields = (_bytes(each) if isinstance(each, str) else each or 0 for each in vars(row).values())
    return _ROW.pack(0, *fields)[HELD_SIZE:]


def decode(data: bytes) -> list[Model]:
    """Nothing, for a file of another format. A row that is being appended is left out."""
    if not (layout := _ROWS.get(data[: len(_MAGIC)])) or len(data) < _HEADER.size:
        return []
    _, namespace, pid, process_limit, gpu, program = _HEADER.unpack_from(data)
    owner, models = (_text(gpu), namespace, pid, _text(program)), []
    for offset in range(_HEADER.size, len(data) - layout.size + 1, layout.size):
        packed = layout.unpack_from(data, offset)
        values: list[Any] = [_text(each) if isinstance(each, bytes) else each for each in packed]
        held, *fields = values
        if (row := Row(*fields)).serial:
            limit = min(filter(None, (row.limit, process_limit)), default=None)
            models.append(Model(*owner, row, held if row.counted else None, limit))
    return models


def _bytes(text: str) -> bytes:
    return text.encode(errors="replace")


def _text(field: bytes) -> str:
    return field.rstrip(b"\0").decode(errors="ignore")  # a long name may be cut within a character
