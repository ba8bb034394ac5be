"""A claim on a GPU, and the file that holds it. docs/multi-gpu.md gives the format."""

import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ortrocm.sizes import format_size
from ortrocm.text import printable

SUFFIX = ".claim"
LARGEST_FILE = 4096
_HEADER = b"ortrocm-claim 1\n"
HELD_OFFSET = len(_HEADER)
JSON_OFFSET = HELD_OFFSET + 8
_FIELDS = {
    "gpu": str,
    "pid": int,
    "pid_namespace": int,
    "program": str,
    "booked": int,
    "expected": int,
    "for_process": bool,
    "for_hip": int,
}


@dataclass(frozen=True)
class Claim:
    gpu: str  # Gpu.key
    pid: int
    pid_namespace: int
    program: str
    booked: int  # 0 without a reservation
    expected: int  # what it is likely to take; only placement looks at this
    for_process: bool = False  # the booking is for all of its process's sessions on this GPU
    held: int = 0
    for_hip: int = 0  # the part of `booked` that HIP is yet to take; a file may leave it out

    @property
    def process(self) -> tuple[int, int]:
        return self.pid_namespace, self.pid

    def __str__(self) -> str:
        return describe(self.pid, self.program, self.booked, self.held)


def describe(pid: int, program: str, reserved: int, held: int) -> str:
    booking = f"{format_size(reserved)} reserved" if reserved else "no reservation"
    return f"pid {pid} ({printable(program)}): {booking}, {format_size(held)} held"


def this_process() -> tuple[int, int]:
    """Containers that share a ledger use the same pids."""
    try:
        return os.stat("/proc/self/ns/pid").st_ino, os.getpid()
    except OSError:
        return 0, os.getpid()


def new_claim(gpu: str, booked: int, expected: int, for_process: bool = False) -> Claim:
    namespace, pid = this_process()
    name = next(iter(sys.argv), "")
    program = os.path.basename(sys.executable or "" if name[:1] in ("", "-") else name)
    return Claim(gpu, pid, namespace, program[:100], booked, expected, for_process)


def folded(claims: Sequence[Claim], viewer: tuple[int, int] | None = None) -> list[Claim]:
    """One GPU's claims, with a process's booking standing for its sessions.

    To the `viewer` process its own booking is room to use, so that one is left out.
    """
    by_size = sorted(claims, key=lambda claim: claim.booked)
    shares = {c.process: c for c in by_size if c.for_process and c.process != viewer}
    result = [c for c in claims if not c.for_process and c.process not in shares]
    for share in shares.values():
        sessions = [c for c in claims if c.process == share.process and not c.for_process]
        booked = max(share.booked, sum(c.booked for c in sessions))
        held = sum(c.held for c in sessions)
        result.append(replace(share, booked=booked, expected=booked, held=held))
    return result


def encode(claim: Claim) -> bytes:
    """Each number is padded to its greatest width, so that it can be rewritten in place."""
    fields = ", ".join(
        f'"{name}": {json.dumps(getattr(claim, name)):>{20 if kind is int else 1}}'
        for name, kind in _FIELDS.items()
    )
    return _HEADER + claim.held.to_bytes(8, "little") + f"{{{fields}}}".encode()


def decode(data: bytes) -> Claim:
    """Raises ValueError, with what is wrong."""
    if not data.startswith(_HEADER):
        newer = re.match(rb"ortrocm-claim (\d{1,9})\n", data)
        raise ValueError(
            f"has format {newer[1].decode()}, so upgrade ortrocm" if newer else "is not a claim"
        )
    if len(data) > LARGEST_FILE:
        raise ValueError(f"is larger than {LARGEST_FILE} bytes")
    try:
        fields = {"for_hip": 0, **json.loads(data[JSON_OFFSET:].decode())}
        values = {name: fields[name] for name in _FIELDS}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ValueError("is damaged") from None
    for value, kind in zip(values.values(), _FIELDS.values(), strict=True):
        if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**64):
            raise ValueError("is damaged")
    return Claim(**values, held=int.from_bytes(data[HELD_OFFSET:JSON_OFFSET], "little"))
