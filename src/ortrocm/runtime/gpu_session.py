"""A native session's life on an AMD GPU: its account, its arena, and recovery from a shortage."""

import contextlib
import logging
import threading
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from ortrocm.hardware import hip
from ortrocm.planning.admission import Admission
from ortrocm.planning.plan import Plan
from ortrocm.runtime import census, out_of_memory, process_limit
from ortrocm.runtime.arena import Arena
from ortrocm.runtime.gate import ANY_RUN, Gate, plain_call
from ortrocm.runtime.options import Options
from ortrocm.runtime.out_of_memory import Shortage
from ortrocm.sizes import format_size

if TYPE_CHECKING:
    from ortrocm._guard import Account

log = logging.getLogger(__name__)
T = TypeVar("T")

# Sessions that run short take turns, or each would take what the other has just freed.
_recovery = threading.RLock()


@dataclass(frozen=True)
class Setup:
    plan: Plan
    providers: dict[str, Options]
    account: "Account | None"  # None without the guard
    admission: Admission
    compact: bool  # the arena takes exactly what is asked for
    trimmable: bool

    @property
    def device_index(self) -> int:
        return self.admission.gpu.device.index


class GpuSession:
    model_name = ""

    def __init__(self, setup: Setup, gate: Gate) -> None:
        self.setup = setup
        self.serial = next(census.serial_numbers)
        self._gate = gate
        self._arena: Arena | None = None  # while there is a native session
        self._account = setup.account
        self._charged: Callable[..., Any] = setup.account.call if setup.account else plain_call
        self._hip = hip.library()
        self._largest_bound_input = -1

    def open(self, create: Callable[[], Any]) -> None:
        native = self._attempt(create, (), repeatable=True)
        # The claim lasts as long as the native session, which can outlive this object.
        weakref.finalize(native, _keep, self.setup.admission).atexit = False
        self._arena = Arena(native, self.setup.device_index, self._account)
        self._hip.clear_error()  # without the guard, the provider's own failed query leaves one
        census.by_serial[self.serial] = self

    def run(self, call: Callable[..., T], args: tuple[Any, ...], size: int, repeatable: bool) -> T:
        """`size` comes from `input_size`. The caller is inside the gate."""
        arena = self._arena if self.setup.compact else None
        if arena and arena.suits(size):
            return self._attempt(call, args, repeatable)
        if not repeatable and self._may_run_short(size):
            self._trim_idle_neighbours()  # there will be no second try
        with arena.refitted(size, with_spare=repeatable) if arena else contextlib.nullcontext():
            return self._attempt(call, args, repeatable)

    def open_lane(self) -> None:
        """Lets later runs skip `run` for as long as it would have nothing to do."""
        if not self.setup.compact:
            self._gate.lane.open(self._charged, *ANY_RUN)
        elif self._arena and (terms := self._arena.suited()):
            self._gate.lane.open(self._charged, *terms, self._account)

    def attempt(self, call: Callable[..., T], args: tuple[Any, ...]) -> T:
        return self._attempt(call, args, repeatable=True)

    def trim(self) -> None:
        self._gate.lane.close()
        if (arena := self._arena) and self.setup.trimmable:
            self._charged(arena.trim, ())

    def trim_if_idle(self) -> None:
        if self._gate.enter_if_idle():
            try:
                self.trim()
            finally:
                self._gate.leave()

    def close(self) -> None:
        """Call it once the session has dropped its own references to the native one."""
        census.by_serial.pop(self.serial, None)
        if self._arena is None:
            return
        # Whatever keeps the native session or its arena alive then keeps as little as possible.
        with contextlib.suppress(Exception):
            self.trim()
        self._arena.native = None
        self._arena = None
        self.setup.admission.release()
        if self._account and self._account.held:
            log.warning(
                "%s stay on %s until the session's IOBindings and OrtValues are deleted",
                format_size(self._account.held),
                self.setup.plan.device,
            )

    def _attempt(self, call: Callable[..., T], args: tuple[Any, ...], repeatable: bool) -> T:
        try:
            result: T = self._charged(call, args)
        except Exception as error:
            shortage = self._shortage(error)
            if shortage is None:
                raise
            if not repeatable or not self._worth_retrying(shortage):
                raise self._give_up(shortage, error) from error
            log.info("Short of memory on %s; trimming to try again", self.setup.plan.device)
        else:
            return result

        with self._alone():
            self._recover(shortage)
            with _recovery:
                self._trim_idle_neighbours()
                return self._attempt(call, args, repeatable=False)

    def _may_run_short(self, size: int) -> bool:
        """Whether the process limit may leave too little for an input of this size."""
        room = process_limit.room(self.setup.device_index)
        if room is None or not self._account:
            return False
        untried = size > self._largest_bound_input
        self._largest_bound_input = max(self._largest_bound_input, size)
        return untried or room < self._account.peak - self._account.held

    def _shortage(self, error: Exception) -> Shortage | None:
        # The frames hold a half-made native session, and with it its memory.
        if self._arena is None:
            traceback.clear_frames(error.__traceback__)
        shortage = out_of_memory.recognise(error, self._account)
        if shortage:
            self._hip.clear_error()
        return shortage

    def _worth_retrying(self, shortage: Shortage) -> bool:
        return self.setup.trimmable and not shortage.is_implausible(self.setup.plan.memory)

    def _give_up(self, shortage: Shortage, error: Exception) -> Exception:
        held = self._account.held if self._account else None
        explained = out_of_memory.explain(shortage, self.setup.plan, held, error)
        self._recover(shortage)
        self._trim_idle_neighbours()  # so that the caller's own next try has all the room there is
        return explained

    def _alone(self) -> contextlib.AbstractContextManager[None]:
        return self._gate.alone()

    def _recover(self, shortage: Shortage) -> None:
        self.trim()

    def _trim_idle_neighbours(self) -> None:
        for other in census.open_sessions():
            if other is not self and other.setup.device_index == self.setup.device_index:
                other.trim_if_idle()


def _keep(_: object) -> None:
    pass
