"""One session's memory on its GPU."""

from ortrocm import _native
from ortrocm.hardware.memory import MemoryInfo
from ortrocm.memory import process_limit
from ortrocm.memory.budget import Budget
from ortrocm.memory.plan import MemoryUsage
from ortrocm.sharing import ledger
from ortrocm.sharing.admission import Admission
from ortrocm.sharing.claim import this_process
from ortrocm.sharing.placement import HEADROOM_SHARE, LARGEST_HEADROOM


class SessionAccount:
    """`guarded`: libraries' own allocations are counted too, and not only the allocator's."""

    def __init__(
        self, admission: Admission, budget: Budget, memory: MemoryInfo | None, guarded: bool
    ) -> None:
        self.admission, self.cap, self.guarded = admission, budget.cap, guarded
        self.device = admission.gpu.device
        self.total = memory.total if memory else None
        self.gpu_memory = process_limit.gpu_memory(admission.gpu, self.total)
        self._account = _native.Account(budget.cap, bool(admission.booked))
        self._takes_what_is_free = budget.room is not None
        if self._takes_what_is_free:
            bookings = _native.Bookings(ledger.folder(), admission.gpu.key, *this_process())
            self._account.leave_room(LARGEST_HEADROOM, HEADROOM_SHARE, bookings)
        if admission.holding:
            admission.holding.follow(self._account)

    def new_model(self, *, pooled: bool, one_run_at_a_time: bool) -> _native.ModelMemory:
        return _native.ModelMemory(self.gpu_memory, self._account, pooled, one_run_at_a_time)

    @property
    def has_answered(self) -> bool:
        """Whether any of the session's runs has succeeded."""
        return self._account.has_answered

    def usage(self) -> MemoryUsage:
        return MemoryUsage(self._account.held, self._account.peak)

    def room(self) -> int:
        """What it could likely still allocate, were all idle blocks given back."""
        return self.gpu_memory.room(self._account)

    def shared_room_at_most(self) -> int:
        """The same by the process's limit, bookings and the kernel's counter, which are certain.

        Its own limit is left out, since no other session's memory would make room under that.
        """
        return self.gpu_memory.shared_room_at_most(self._account)

    def most_now(self) -> int:
        """The most that it could hold at this moment."""
        return self._account.in_use + self.room()

    def lowest_cap(self) -> int | None:
        """Its own limit, or the process's if that is lower."""
        return min(filter(None, (self.cap, process_limit.size(self.device.index))), default=None)

    def limit_now(self) -> int | None:
        """Its lowest cap; with none, the most that the GPU would let it hold at this moment."""
        if (cap := self.lowest_cap()) or not self._takes_what_is_free:
            return cap
        return min(self.most_now(), self.total or 0)

    def trim(self) -> None:
        self.gpu_memory.trim(self._account)

    def rest(self) -> None:
        """Trims, and until the next run also gives back whatever the program frees later."""
        self.gpu_memory.trim(self._account, rest=True)

    def close(self) -> None:
        self.rest()
        self.admission.release()
