"""What this process has in the ledger. However many sessions it has, a GPU costs it four files.

Three are claims: the sum of its sessions that have reserved, the sum of the others, and the booking
for the whole process. The fourth lists the models.
"""

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ortrocm import _native
from ortrocm.sharing import listing
from ortrocm.sharing.claim import HELD_OFFSET, Claim, new_claim
from ortrocm.sharing.ledger import ClaimFile, Ledger, folder
from ortrocm.sizes import MIB

log = logging.getLogger(__name__)

# What a process's first queue on a GPU takes, for good: 140 MiB of scratch and one block
# (GpuAgent::ReserveScratch in ROCr 6.2; HIP 6.3.3 and 7.2.4 ask the simulated kernel for as much).
HIP_MEMORY = 142 * MIB

_lock = threading.RLock()
_changes = _native.Leases()  # tells a thread whether it is itself in the midst of a change
_leaving: list["Holding"] = []
_tenants: dict[tuple[str, str], "_Tenant"] = {}  # by the ledger's folder and the GPU
_has_queue: set[str] = set()  # GPUs on which HIP has taken its memory


@dataclass
class _Sum:
    file: ClaimFile
    members: int = 0
    booked: int = 0
    expected: int = 0


class _Tenant:
    """This process on one GPU."""

    def __init__(self, ledger: Ledger, gpu: str) -> None:
        self.ledger, self.owner = ledger, new_claim(gpu, 0, 0)
        self.sums: dict[bool, _Sum] = {}  # by whether the sessions have reserved
        self.booking: _Sum | None = None  # for the whole process
        self.for_hip = 0  # part of each booking, until the GPU's own counter shows it
        self.process_limit = 0
        self.listing: _native.LedgerFile | None = None
        self.rows = 0
        self.free_rows: list[int] = []

    def rewrite(self) -> None:
        for each in filter(None, (*self.sums.values(), self.booking)):
            for_hip = self.for_hip if each.booked else 0
            each.file.rewrite(each.booked + for_hip, each.expected + for_hip, for_hip)

    def book_process(self, size: int) -> None:
        if size:
            self.booking = self.booking or _Sum(self.record(for_process=True, watched=True))
            self.booking.booked = self.booking.expected = size
        elif self.booking:
            self.booking.file.release()
            self.booking = None

    def record(self, *, for_process: bool = False, watched: bool) -> ClaimFile:
        file = self.ledger.record(replace(self.owner, for_process=for_process))
        if watched:
            file.watch()
        return file

    def take_row(self) -> int:
        if not self.listing:
            header = listing.encode_header(self.owner, self.process_limit)
            try:
                self.listing = self.ledger.new_file(self.owner, listing.SUFFIX, header)
            except OSError as error:
                log.info("Other processes will not see this one's models: %s", error)
        if not self.free_rows:
            self.free_rows.append(self.rows)
            self.rows += 1
        return self.free_rows.pop()

    def close_if_empty(self) -> None:
        if self.sums:
            return
        self.book_process(0)
        if self.listing:
            self.listing.release()
        if _tenants.get(key := (self.ledger.path, self.owner.gpu)) is self:  # not after a fork
            del _tenants[key]


class Holding:
    """One session's part in those files."""

    _sum: _Sum | None = None
    _account: _native.Account | None = None
    _position: int | None = None
    row = listing.Row()
    exiting = False  # this module may be gone by the time that the last sessions are collected

    def __init__(
        self, ledger: Ledger, gpu: str, booked: int, expected: int, for_hip: int = 0
    ) -> None:
        self._booked, self._expected = booked, expected
        with _changing():
            tenant = self._tenant = _tenants.get((ledger.path, gpu)) or _Tenant(ledger, gpu)
            if bool(booked) not in tenant.sums:
                tenant.sums[bool(booked)] = _Sum(tenant.record(watched=bool(booked)))
            _tenants[ledger.path, gpu] = tenant
            tenant.for_hip = 0 if gpu in _has_queue else max(tenant.for_hip, for_hip)
            self._sum = tenant.sums[bool(booked)]
            self._count(self._sum, 1)

    def book_process(self, size: int) -> None:
        """At least so much, until the process's last session on the GPU ends."""
        with _changing():
            self._tenant.book_process(max(size, process_booking(self._tenant.owner.gpu)))
            self._tenant.rewrite()

    def follow(self, account: _native.Account) -> None:
        """Has the account write what the session holds into the files, whenever that changes."""
        with _changing():
            if self._sum:
                self._account, self._position = account, self._tenant.take_row()
                place = self._tenant.listing, listing.offset_of(self._position)
                _native.publish(account, self._sum.file.native, HELD_OFFSET, *place)

    def show(self, row: listing.Row) -> None:
        with _changing():
            self.row, tenant = row, self._tenant
            self._write(row)
            if row.loaded and tenant.owner.gpu not in _has_queue:
                _has_queue.add(tenant.owner.gpu)
                tenant.for_hip = 0
                tenant.rewrite()

    def taken_out_of(self, claims: list[Claim]) -> list[Claim]:
        """The claims as they would be without this session."""
        owner, held = self._tenant.owner, self._account.held if self._account else 0

        def lessened(claim: Claim) -> Claim:
            is_own = (claim.gpu, claim.process) == (owner.gpu, owner.process)
            if not is_own or claim.for_process or bool(claim.booked) != bool(self._booked):
                return claim
            return replace(
                claim,
                booked=max(claim.booked - self._booked, 0),
                expected=max(claim.expected - self._expected, 0),
                held=max(claim.held - held, 0),
            )

        return list(map(lessened, claims)) if self._sum else claims

    def keep_across_exec(self) -> None:
        """The claim then lasts until the program that replaces this one ends."""
        if self._sum:
            self._sum.file.native.keep_across_exec()

    def release(self) -> None:
        if self._sum and not self.exiting:
            _leaving.append(self)
            _let_leave()

    __del__ = release

    def _leave(self) -> None:
        total, tenant, self._sum = self._sum, self._tenant, None
        if not total:
            return
        if self._account:
            _native.withdraw(self._account)
        if self._position is not None:
            self._write(listing.Row())
            tenant.free_rows.append(self._position)
            self._position = None
        self._count(total, -1)
        if not total.members:
            tenant.sums.pop(bool(self._booked)).file.release()
        tenant.close_if_empty()

    def _count(self, total: _Sum, sign: int) -> None:
        total.members += sign
        total.booked += sign * self._booked
        total.expected += sign * self._expected
        self._tenant.rewrite()

    def _write(self, row: listing.Row) -> None:
        if (file := self._tenant.listing) and self._position is not None:
            offset = listing.offset_of(self._position) + listing.HELD_SIZE
            file.write(offset, listing.encode_row(row))


def hip_memory_to_come(gpu: str) -> int:
    return 0 if gpu in _has_queue else HIP_MEMORY


def process_booking(gpu: str) -> int:
    booking = (tenant := _tenants.get((folder(), gpu))) and tenant.booking
    return booking.booked if booking else 0


def lower_process_booking(gpu: str, size: int) -> None:
    with _changing():
        if size < process_booking(gpu):
            tenant = _tenants[folder(), gpu]
            tenant.book_process(size)
            tenant.rewrite()


def show_process_limit(gpu: str, size: int) -> None:
    with _changing():
        if (tenant := _tenants.get((folder(), gpu))) and tenant.process_limit != size:
            tenant.process_limit = size
            if tenant.listing:
                tenant.listing.write(0, listing.encode_header(tenant.owner, size))


@contextlib.contextmanager
def _changing() -> Iterator[None]:
    try:
        with _lock, _changes:
            _native.put_back_ledger_files()
            yield
    finally:
        _let_leave()


def _let_leave() -> None:
    """The collector or a signal handler may end a session in the midst of a change. That waits."""
    while _leaving and not _changes.mine:
        with _lock, _changes:
            if _leaving:
                _leaving.pop()._leave()


@atexit.register
def _release_all() -> None:
    Holding.exiting = True
    _native.release_ledger_files()


def _after_fork() -> None:
    _lock._at_fork_reinit()  # type: ignore[attr-defined]
    _tenants.clear()
    _has_queue.clear()


os.register_at_fork(after_in_child=_after_fork)
