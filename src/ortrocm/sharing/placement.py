"""Chooses a GPU."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ortrocm.hardware.discovery import Gpu
from ortrocm.sharing.claim import Claim
from ortrocm.sizes import MIB

LARGEST_HEADROOM, HEADROOM_SHARE = 512 * MIB, 0.1


def headroom(free: int) -> int:
    """What idle memory, bookings and the choice of a GPU leave for HIP itself and the display."""
    return min(LARGEST_HEADROOM, int(free * HEADROOM_SHARE))


@dataclass(frozen=True)
class Load:
    """One GPU as a new session finds it. With no figures, `free` is 0 and `total` None."""

    gpu: Gpu
    free: int
    total: int | None
    claims: Sequence[Claim]
    need: int  # of the new session
    for_hip: int = 0  # what a booking must add, since HIP has yet to take it in this process
    own: int = 0  # what is in use already, and would be inside the new booking

    @property
    def promised(self) -> int:
        """Booked, and not yet allocated."""
        return sum(max(claim.booked - claim.held, 0) for claim in self.claims)

    @property
    def bookable(self) -> int:
        """The same whether or not the bookings have been allocated yet."""
        in_use = sum(min(claim.held, claim.booked) for claim in self.claims)
        capacity = min(self.free + in_use + self.own, self.total or 0)
        booked = sum(claim.booked for claim in self.claims)
        return max(capacity - headroom(capacity) - booked - self.for_hip, 0)

    @property
    def may_soon_fit(self) -> bool:
        """While a process loads its first model, HIP's memory there can count twice."""
        return self.need <= self.bookable + sum(claim.for_hip for claim in self.claims)

    @property
    def can_ever_fit(self) -> bool:
        total = self.total or 0
        return total > 0 and self.need <= total - headroom(total) - self.for_hip

    @property
    def room(self) -> int:
        """What will be free once each session has taken what it is expected to."""
        coming = sum(max(claim.expected - claim.held, 0) for claim in self.claims)
        return max(self.free - headroom(self.free) - coming, 0)


def preferred(gpus: Sequence[Gpu]) -> list[Gpu]:
    """The discrete GPUs, or all of them if none is."""
    return [gpu for gpu in gpus if not gpu.device.integrated] or list(gpus)


def place(loads: Sequence[Load], process: tuple[int, int], home: Collection[int] = ()) -> Load:
    """`home` has the indices of the GPUs that `process` uses, in case the claims do not show it."""

    def merit(load: Load) -> tuple[float, ...]:
        processes = {claim.process for claim in load.claims}
        fits = load.need <= load.room
        at_home = fits and (process in processes or load.gpu.device.index in home)
        # Dividing the room weighs compute too, and spreads workers that have allocated nothing yet.
        return fits, at_home, load.room / (1 + len(processes)), -len(processes), load.free

    return max(loads, key=merit)
