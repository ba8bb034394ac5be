"""How release 0.1 reads the ledger. It shares no code with ortrocm, and must never change."""

import fcntl
import json

KINDS = {
    "gpu": str,
    "pid": int,
    "pid_namespace": int,
    "program": str,
    "booked": int,
    "expected": int,
    "for_process": bool,
}


def decode(data):
    """It fails where that release would refuse to reserve."""
    assert data.startswith(b"ortrocm-claim 1\n")
    assert len(data) <= 4096
    fields = json.loads(data[24:].decode())
    for name, kind in KINDS.items():
        assert type(fields[name]) is kind
        assert kind is not int or 0 <= fields[name] < 2**64
    return {"held": int.from_bytes(data[16:24], "little"), **{name: fields[name] for name in KINDS}}


def live_claims(folder):
    for path in folder.glob("*.claim"):
        with path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                yield decode(file.read())


def promised(folder):
    """The bytes that it would leave alone: booked, and not yet allocated."""
    claims, total = list(live_claims(folder)), 0
    for pid in {claim["pid"] for claim in claims}:
        sessions = [c for c in claims if c["pid"] == pid and not c["for_process"]]
        if shares := [c for c in claims if c["pid"] == pid and c["for_process"]]:
            booked = max(shares[-1]["booked"], sum(c["booked"] for c in sessions))
            total += max(booked - sum(c["held"] for c in sessions), 0)
        else:
            total += sum(max(c["booked"] - c["held"], 0) for c in sessions)
    return total
