"""Admits a session to a GPU: reads the ledger, decides, and records a claim, under one lock."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ortrocm import ray_worker
from ortrocm.errors import NoDeviceError, OrtRocmError, OutOfMemoryError, ProbeError
from ortrocm.hardware.discovery import Gpu, nodes_under_mask, survey
from ortrocm.hardware.memory import MemoryInfo, quiet_memory_info
from ortrocm.sharing.claim import Claim, folded, new_claim, this_process
from ortrocm.sharing.holding import Holding
from ortrocm.sharing.ledger import Ledger, LedgerError, open_ledger
from ortrocm.sharing.placement import Load, headroom, place, preferred
from ortrocm.sizes import Limit, format_size

log = logging.getLogger(__name__)

# Memory that another session is allocating at this instant counts twice, so even a reservation
# that may not wait gets a second look.
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Request:
    gpus: Sequence[Gpu]  # to choose among
    limit: Limit
    model_size: int = 0
    home: Collection[int] = ()
    for_process: bool = False  # see Claim
    replaces: "Admission | None" = (
        None  # it does not count against this one, and passes its booking on
    )


@dataclass(frozen=True)
class Admission:
    gpu: Gpu
    promised: int  # to other sessions
    booked: int
    holding: Holding | None
    problems: tuple[str, ...] = ()

    @property
    def caveat(self) -> str:
        return " ".join(["Other processes' claims on GPUs may be missed.", *self.problems])

    def release(self) -> None:
        if self.holding:
            self.holding.release()


def candidates() -> list[Gpu]:
    """The GPUs that a session may use when it names none."""
    found = survey()
    gpus = list(found.gpus)
    # Ray hides the other GPUs, unless it is told not to or HIP has started too early.
    if any(gpu.node for gpu in gpus) and (assigned := ray_worker.assignment()):
        nodes = nodes_under_mask(assigned.mask)
        gpus = [gpu for node in nodes for gpu in gpus if gpu.node == node]
        if not gpus:
            raise NoDeviceError(
                f"Ray assigned GPU {assigned.mask}, which HIP does not list here. Install amdsmi, "
                "by which Ray recognises AMD GPUs, and do not start HIP before the task or actor "
                f"does. {found.describe()}"
            )
    return preferred(gpus)


def admit(request: Request, *, expects_memory: bool = True) -> Admission:
    """Places a session without a booking. It goes on whatever is wrong with the ledger."""
    load = None
    try:
        with open_ledger() as ledger:
            has_choice = len(request.gpus) > 1
            with ledger.locked() if has_choice else contextlib.nullcontext():
                loads, problems = _loads(request, ledger)
                load = place(loads, this_process(), request.home)
                expected = load.need if expects_memory else 0
                holding = ledger.record(new_claim(load.gpu.key, 0, expected))
        return Admission(load.gpu, load.promised, 0, holding, tuple(problems))
    except LedgerError as error:
        load = load or place(_loads_without_lock(request), this_process(), request.home)
        return Admission(load.gpu, load.promised, 0, None, (str(error),))


def reserve(request: Request, timeout: float) -> Admission:
    deadline = time.monotonic() + max(timeout, _POLL_SECONDS)
    while True:
        try:
            with open_ledger() as ledger, ledger.locked():
                loads, problems = _loads(request, ledger)
                if problems:
                    raise LedgerError(" ".join(problems))
                if roomy := _inherited(request, loads) or [
                    load for load in loads if load.total and load.need <= load.bookable
                ]:
                    load = place(roomy, this_process(), request.home)
                    claim = new_claim(load.gpu.key, load.need, load.need, request.for_process)
                    return Admission(load.gpu, load.promised, load.need, ledger.record(claim))
        except LedgerError as error:
            raise OrtRocmError(f"Cannot reserve memory. {error}") from error
        if not any(load.total for load in loads):
            quiet_memory_info(loads[0].gpu)  # raises, with the reason
        if all(not (total := load.total) or load.need > total - headroom(total) for load in loads):
            raise _refusal(loads, "That is more than an empty GPU gives, so lower memory_limit.")
        if time.monotonic() >= deadline:
            wait = f"No room came in {timeout:g} s. " if timeout else ""
            advice = "Lower memory_limit, run fewer workers, or wait longer with reserve_timeout."
            raise _refusal(loads, wait + advice)
        time.sleep(_POLL_SECONDS)


def _inherited(request: Request, loads: list[Load]) -> list[Load]:
    old = request.replaces
    return [
        load for load in loads if old and load.gpu.key == old.gpu.key and load.need <= old.booked
    ]


def _loads(request: Request, ledger: Ledger | None) -> tuple[list[Load], list[str]]:
    # Sessions allocate and free meanwhile. The lower of two readings errs on the safe side.
    before = list(map(_memory, request.gpus))
    claims, problems = (
        ledger.read(request.replaces.holding if request.replaces else None) if ledger else ([], [])
    )
    by_gpu: dict[str, list[Claim]] = defaultdict(list)
    for claim in claims:
        by_gpu[claim.gpu].append(claim)
    loads, process = [], this_process()
    for gpu, earlier in zip(request.gpus, before, strict=True):
        later = _memory(gpu)
        free, total = (
            (min(earlier.free, later.free), later.total) if earlier and later else _UNKNOWN
        )
        need = request.limit.bytes_of(total) or request.model_size
        loads.append(Load(gpu, free, total, folded(by_gpu[gpu.key], process), need))
    return loads, problems


def _loads_without_lock(request: Request) -> list[Load]:
    try:
        with open_ledger(create=False) as ledger:
            return _loads(request, ledger)[0]
    except LedgerError:
        return _loads(request, None)[0]


def _memory(gpu: Gpu) -> MemoryInfo | None:
    try:
        return quiet_memory_info(gpu)
    except ProbeError as error:
        log.info("%s", error)
        return None


def _refusal(loads: Sequence[Load], advice: str) -> OutOfMemoryError:
    lines = ["No GPU has room for the reservation."]
    for load in loads:
        figures = "its memory cannot be read"
        if load.total:
            figures = (
                f"{format_size(load.need)} wanted, {format_size(load.bookable)} can be booked, "
                f"{format_size(load.free)} free of {format_size(load.total)}"
            )
        lines += [f"  {load.gpu.device}: {figures}", *(f"    {claim}" for claim in load.claims)]
    error = OutOfMemoryError("\n".join([*lines, advice]))
    if (roomiest := max(loads, key=lambda load: load.bookable)).total:
        error.requested = error.limit = roomiest.need
        error.held, error.free = 0, roomiest.free
    return error


_UNKNOWN = (0, None)
