"""Tells a shortage of GPU memory from other errors, and explains it."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from ortrocm import _native
from ortrocm._native import Refusal
from ortrocm.errors import OrtRocmError, OutOfMemoryError, Tally
from ortrocm.hardware.memory import MemoryInfo, memory_info
from ortrocm.memory import process_limit
from ortrocm.memory.account import SessionAccount
from ortrocm.sharing import listing
from ortrocm.sharing.claim import folded, this_process
from ortrocm.sharing.ledger import current_claims, current_models
from ortrocm.sizes import MIB, format_size
from ortrocm.text import printable

raised = Tally()

_IMPLAUSIBLE = 4  # times the GPU's size
_MOST_NAMED = 8
# The arena gives up when nine tenths of its last request would be too little (bfc_arena.cc).
_ARENA_BACKOFF = 0.9
# With the guard off nothing sees the arena's requests, and its own words are all there is.
_UNGUARDED = re.compile(r"is smaller than requested bytes of (\d+)|HIP failure 2\b")
_CAUSES = {
    Refusal.Cause.SESSION_LIMIT: "The session's limit leaves too little. It counts the "
    "workspaces of BLAS and MIOpen too.",
    Refusal.Cause.PROCESS_LIMIT: "The process limit leaves too little.",
    Refusal.Cause.GPU_FULL: "The GPU has too little memory that is neither in use nor reserved.",
}


@dataclass(frozen=True)
class Shortage:
    """A call whose answer cannot be trusted, because an allocation of its model was refused."""

    error: BaseException | None  # ONNX Runtime's
    repeatable: bool
    requested: int | None = None
    held: int | None = None
    cause: Refusal.Cause | None = None
    needed: int = 0  # by this call, at the least, even alone on a fresh model

    def is_hopeless(self, account: SessionAccount) -> bool:
        return self.needed > (account.lowest_cap() or account.total or self.needed)


def forbid_repeating(error: Exception) -> None:
    """For a run that may have written over its own inputs, should its error be a shortage."""
    vars(error)["repeatable"] = False


def recognise(error: Exception, account: SessionAccount) -> Shortage | None:
    repeatable = getattr(error, "repeatable", True)
    # An error about the request itself quotes the caller's names, which could hold any text.
    about_request = isinstance(error, ValueError) or type(error).__name__ == "InvalidArgument"
    match = None if account.guarded or about_request else _UNGUARDED.search(str(error))
    if not (match or isinstance(error, _native.Untrusted)):
        return None
    for each in filter(None, (error, error.__cause__)):
        each.__traceback__ = None  # its frames hold the native session, which must go
    if not isinstance(error, _native.Untrusted):
        return Shortage(error, repeatable, int(match[1]) if match and match[1] else None)
    repeatable = repeatable or not error.started
    if (refusal := error.refusal) is None:  # another thread's library may yet recover
        return Shortage(error.__cause__, repeatable)
    needed = max(refusal.needed, int(_ARENA_BACKOFF * refusal.requested)) if error.refused else 0
    held = refusal.held if account.guarded else None
    return Shortage(error.__cause__, repeatable, refusal.requested, held, refusal.cause, needed)


def explain(shortage: Shortage, account: SessionAccount, remark: str = "") -> OutOfMemoryError:
    try:
        memory = memory_info(account.device)
        figures = f"{format_size(memory.free)} free of {format_size(memory.total)}"
    except OrtRocmError:
        memory, figures = None, "cannot be read"
    requested, held = shortage.requested, shortage.held
    shared = process_limit.size(account.device.index)
    name = account.admission.holding and account.admission.holding.row.name
    lines = [
        f"Out of memory on {account.device}. {_CAUSES[shortage.cause] if shortage.cause else ''}",
        *([f"model: {printable(name)}"] if name else []),
        f"request: {format_size(requested) if requested else 'of a size not reported'}",
        f"limit: {format_size(account.cap) if account.cap else 'none'}",
        *([f"process limit: {format_size(shared)}"] if shared else []),
        *([f"held by this session: {format_size(held)}"] if held is not None else []),
        f"GPU memory: {figures}",
        *_other_holders(account, memory),
    ]
    if requested and memory and requested > _IMPLAUSIBLE * memory.total:
        advice = (
            "The request is far above this GPU's size, so it is likely a fault in the provider, "
            "not a limit set too low. Check the inputs' shapes, then try another provider or "
            "release of ONNX Runtime."
        )
    else:
        advice = (
            "Try a smaller batch or input, a higher limit, or closing other sessions and programs "
            "on this GPU. `ortrocm bench MODEL` measures what a model needs."
        )
    said = f"ONNX Runtime said: {shortage.error}" if shortage.error else ""
    error = create(
        "\n".join(filter(None, ["\n  ".join(map(str.strip, lines)), advice, remark, said]))
    )
    error.requested, error.held, error.free = requested, held, memory.free if memory else None
    error.limit = shared if shortage.cause == Refusal.Cause.PROCESS_LIMIT else account.lowest_cap()
    return error


def _other_holders(account: SessionAccount, memory: MemoryInfo | None) -> list[str]:
    holding, gpu = account.admission.holding, account.admission.gpu.key
    claims = [claim for claim in current_claims()[0] if claim.gpu == gpu]
    claims = folded(holding.taken_out_of(claims) if holding else claims, this_process())
    claims.sort(key=lambda claim: max(claim.held, claim.booked), reverse=True)
    holders = [claim for claim in claims if claim.held or claim.booked]
    itself = this_process(), holding and holding.row.serial
    named = listing.summaries(
        m for m in current_models() if m.gpu == gpu and (m.process, m.row.serial) != itself
    )
    lines = [f"  {claim}{named.pop(claim.process, '')}" for claim in holders[:_MOST_NAMED]]
    if rest := holders[_MOST_NAMED:]:
        lines.append(f"  {len(rest)} more: {format_size(sum(claim.held for claim in rest))} held")
    unclaimed = memory.used - account.usage().held - sum(c.held for c in claims) if memory else 0
    if unclaimed >= MIB:
        lines.append(f"  other programs, the display and HIP itself: {format_size(unclaimed)}")
    return [f"the rest: {'; '.join(map(str.strip, lines))}"] if lines else []


def create(message: str) -> OutOfMemoryError:
    """An OutOfMemoryError that handlers written for ONNX Runtime's errors catch too."""
    raised.add(message)
    return _restore(message)


def _restore(*args: object) -> OutOfMemoryError:
    return _compatible_class()(*args)


@functools.cache
def _compatible_class() -> type[OutOfMemoryError]:
    try:
        from ortrocm.ort import private
    except ImportError:  # unpickled in a process without ONNX Runtime
        return OutOfMemoryError

    def reduce(error: Exception) -> tuple[Any, ...]:
        return _restore, error.args, vars(error)

    members = {"__module__": "ortrocm", "__reduce__": reduce}
    return type(
        "OutOfMemoryError", (OutOfMemoryError, private.Fail, private.RuntimeException), members
    )
