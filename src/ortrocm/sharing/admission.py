"""Admits a session to a GPU: reads the ledger, decides, and records a claim, under one lock."""

import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ortrocm import ray_worker
from ortrocm.errors import NoDeviceError, OrtRocmError, OutOfMemoryError, ProbeError
from ortrocm.hardware.discovery import Gpu, nodes_under_mask, survey
from ortrocm.hardware.memory import MemoryInfo, quiet_memory_info
from ortrocm.hardware.support import supported
from ortrocm.sharing import holding, listing
from ortrocm.sharing.claim import Claim, folded, this_process
from ortrocm.sharing.holding import Holding
from ortrocm.sharing.ledger import Ledger, LedgerError, current_models, open_ledger
from ortrocm.sharing.placement import Load, place, preferred
from ortrocm.sizes import MIB, Limit, format_size

log = logging.getLogger(__name__)

# Memory that another session is allocating at this instant counts twice, so even a reservation
# that may not wait gets a second look.
_POLL_SECONDS = 0.05
_STARTING_PATIENCE = 5  # seconds; see Load.may_soon_fit


@dataclass(frozen=True)
class Request:
    gpus: Sequence[Gpu]  # to choose among
    limit: Limit
    model_size: int = 0
    home: Collection[int] = ()
    for_process: bool = False  # `limit` is the process's, and "auto" books all that there is
    # It does not count against this one, and passes its booking on.
    replaces: "Admission | None" = None
    with_hip: bool = True  # False if the caller has left room for HIP's own memory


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
    return preferred(supported(gpus))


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
                part = Holding(ledger, load.gpu.key, 0, expected)
        return Admission(load.gpu, load.promised, 0, part, tuple(problems))
    except LedgerError as error:
        load = load or place(_loads_without_lock(request), this_process(), request.home)
        return Admission(load.gpu, load.promised, 0, None, (str(error),))


def reserve(request: Request, timeout: float) -> Admission:
    if request.for_process:  # a process books once, so its models stay together
        booked = [gpu for gpu in request.gpus if holding.process_booking(gpu.key)]
        request = replace(request, gpus=booked or request.gpus)
    start = None
    while True:
        try:
            with open_ledger() as ledger:
                ledger.wait_if_new()
                with ledger.locked():
                    loads, problems = _loads(request, ledger)
                    if problems:
                        raise LedgerError(" ".join(problems))
                    if load := _choice(request, loads, ledger):
                        return _book(request, load, ledger)
        except LedgerError as error:
            raise OrtRocmError(f"Cannot reserve memory. {error}") from error
        if not any(load.total for load in loads):
            quiet_memory_info(loads[0].gpu)  # raises, with the reason
        setting = "the process limit" if request.for_process else "memory_limit"
        if not any(load.can_ever_fit for load in loads):
            raise _refusal(loads, f"That is more than an empty GPU gives, so lower {setting}.")
        least = _STARTING_PATIENCE if any(load.may_soon_fit for load in loads) else _POLL_SECONDS
        start = start or time.monotonic()
        if time.monotonic() >= start + max(timeout, least):
            raise _refusal(loads, _advice(loads, setting, timeout))
        time.sleep(_POLL_SECONDS)


def room_for_process(gpu: Gpu) -> int | None:
    """All that this process could book now, with what it holds; None if there is no telling."""
    (load,) = _loads_without_lock(Request([gpu], Limit("auto"), for_process=True))
    return max(load.bookable, MIB) if load.total else None


def _choice(request: Request, loads: list[Load], ledger: Ledger) -> Load | None:
    if booked := _booked_already(request, loads):
        return place(booked, this_process(), request.home)
    if not (roomy := [load for load in loads if load.total and load.need <= load.bookable]):
        return None
    load = place(roomy, this_process(), request.home)
    if not any(claim.booked and claim.held for claim in load.claims):
        return load
    # What a booking's holder took and gave back while we read would count as both held and free.
    (again,), _ = _loads(replace(request, gpus=[load.gpu]), ledger)
    return load if load.need <= again.bookable else None


def _book(request: Request, load: Load, ledger: Ledger) -> Admission:
    own = 0 if request.for_process else load.need
    part = Holding(ledger, load.gpu.key, own, own, load.for_hip)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(part.release)
        if request.for_process:
            part.book_process(load.need)
        on_failure.pop_all()
    return Admission(load.gpu, load.promised, load.need, part)


def _booked_already(request: Request, loads: list[Load]) -> list[Load]:
    def booking(gpu: str) -> int:
        if request.for_process:
            return holding.process_booking(gpu)
        old = request.replaces
        return old.booked if old and old.gpu.key == gpu else 0

    return [load for load in loads if 0 < load.need <= booking(load.gpu.key)]


def _loads(request: Request, ledger: Ledger | None) -> tuple[list[Load], list[str]]:
    # Sessions allocate and free meanwhile. The lower of two readings errs on the safe side.
    before = list(map(_memory, request.gpus))
    claims, problems = ledger.read() if ledger else ([], [])
    if request.replaces and request.replaces.holding:
        claims = request.replaces.holding.taken_out_of(claims)
    by_gpu: dict[str, list[Claim]] = defaultdict(list)
    for claim in claims:
        by_gpu[claim.gpu].append(claim)
    loads = []
    for gpu, earlier in zip(request.gpus, before, strict=True):
        later = _memory(gpu)
        free, total = (
            (min(earlier.free, later.free), later.total) if earlier and later else _UNKNOWN
        )
        loads.append(_load(request, gpu, free, total, by_gpu[gpu.key]))
    return loads, problems


def _load(request: Request, gpu: Gpu, free: int, total: int | None, claims: list[Claim]) -> Load:
    process = this_process()
    need = request.limit.bytes_of(total) or request.model_size
    for_hip = holding.hip_memory_to_come(gpu.key) if request.with_hip else 0
    own = [claim for claim in claims if claim.process == process]
    if not request.for_process:
        for_hip = 0 if any(claim.for_hip for claim in own) else for_hip
        return Load(gpu, free, total, folded(claims, process), need, for_hip)
    others = folded([claim for claim in claims if claim.process != process])
    load = Load(gpu, free, total, others, need, for_hip, sum(claim.held for claim in own))
    if request.limit.explicit:
        return load
    return replace(load, need=holding.process_booking(gpu.key) or max(load.bookable, need, MIB))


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


def _advice(loads: Sequence[Load], setting: str, timeout: float) -> str:
    wait = f"No room came in {timeout:g} s. " if timeout else ""
    advice = f"{wait}Lower {setting}, run fewer workers, or wait longer with reserve_timeout."
    if any(c.booked and c.process == this_process() for load in loads for c in load.claims):
        advice += (
            " Each session of this process books its own memory_limit. To book once for all of "
            "them, set ORTROCM_PROCESS_LIMIT in its place."
        )
    return advice


def _refusal(loads: Sequence[Load], advice: str) -> OutOfMemoryError:
    lines, models = ["No GPU has room for the reservation."], current_models()
    for load in loads:
        figures = "its memory cannot be read"
        if load.total:
            hip = f" beside HIP's own {format_size(load.for_hip)}" if load.for_hip else ""
            figures = (
                f"{format_size(load.need)} wanted, {format_size(load.bookable)} can be booked"
                f"{hip}, {format_size(load.free)} free of {format_size(load.total)}"
            )
        named = listing.summaries(model for model in models if model.gpu == load.gpu.key)
        lines.append(f"  {load.gpu.device}: {figures}")
        lines += [f"    {claim}{named.pop(claim.process, '')}" for claim in load.claims]
    error = OutOfMemoryError("\n".join([*lines, advice]))
    if (roomiest := max(loads, key=lambda load: load.bookable)).total:
        error.requested = error.limit = roomiest.need
        error.held, error.free = 0, roomiest.free
    return error


_UNKNOWN = (0, None)
