"""When a model gives its memory back: after it has been idle, or when another one is short.

Idle models are evicted least recently used first. `reloadable.py` says which may be unloaded.
"""

import atexit
import functools
import itertools
import math
import time
import weakref
from collections.abc import Callable

from ortrocm import _native
from ortrocm._native import Refusal
from ortrocm.errors import warn
from ortrocm.hardware import hip
from ortrocm.loading import registry
from ortrocm.loading.registry import Entry
from ortrocm.memory.account import SessionAccount
from ortrocm.memory.out_of_memory import Shortage

# Seconds for which a call that would otherwise fail waits for a running model to become idle.
_PATIENCE, _POLL = 5, 0.002
# The driver can refuse what seems to fit, so room that merely appears earns only so many tries.
_MOST_SPARE_TRIES = 20
TRIM_AFTER = 10  # seconds
_SHORTEST_POLL, _LONGEST_SLEEP = 0.1, 24 * 3600
# Models are loaded over and over if this many have been needed again within so many seconds.
_MOST_QUICK_RETURNS, _QUICK_RETURN = 10, 60
_quick_returns = itertools.count(1)

atexit.register(_native.stop_background)


def enable_eviction(account: SessionAccount) -> None:
    """Lets a run's allocation evict, before it is refused."""
    account.gpu_memory.set_evictor(functools.partial(evict, account.device.index))


def make_room_to_load(session: Entry, weights: int) -> None:
    """Spares a load that would be refused halfway. HIP's figure alone is no proof of that."""
    account = session.account
    if weights <= (account.cap or weights):
        while weights > account.shared_room_at_most() and account.gpu_memory.drop_spare():
            pass
        evict(account.device.index, weights - account.shared_room_at_most())


class Relief:
    """For one call or load of a session, however many tries that takes."""

    def __init__(self, session: Entry) -> None:
        self._session, self._device_index = session, session.account.device.index
        self._began, self._spare_tries = time.monotonic(), _MOST_SPARE_TRIES

    def helps(self, shortage: Shortage, *, patient: bool) -> bool:
        """After a refusal. Whether memory has been freed, so that another try is worth while."""
        if shortage.cause == Refusal.Cause.SESSION_LIMIT:
            return False
        if self._session.account.cap and not shortage.cause:
            return False
        if not patient:
            return evict(self._device_index, self._missing(shortage))
        deadline = time.monotonic() + _PATIENCE
        while True:
            # In this order, memory that a neighbour frees meanwhile shows in one or the other.
            hopeful = _victims(self._device_index, max(self._missing(shortage), 1), self._session)
            missing = self._missing(shortage)
            if missing <= 0 and self._spare_tries and self._neighbours_have_run():
                self._spare_tries -= 1
                return True
            if evict(self._device_index, max(missing, 1)):
                return True
            if not hopeful or time.monotonic() > deadline:
                return False
            time.sleep(_POLL)

    def _missing(self, shortage: Shortage) -> int:
        account = self._session.account
        return (shortage.held or 0) + (shortage.requested or 0) - account.most_now()

    def _neighbours_have_run(self) -> bool:
        sessions = registry.open_sessions(self._device_index).values()
        return any(s.busy or s.last_used > self._began for s in sessions if s is not self._session)


def evict(device_index: int, missing: int) -> bool:
    """Whether memory was freed. No model is touched, unless together they hold the missing bytes.

    What ONNX Runtime's arena has cached may be enough, and giving that back spares a reload.
    """
    has_shrunk, victims = False, _victims(device_index, missing)
    while (freed := sum(victim.shrink_arena_if_idle() for victim in victims)) > 0:
        has_shrunk, missing = True, missing - freed
        victims = _victims(device_index, missing)
    reason = "another model needs its memory"
    return sum(victim.unload_if_idle(reason) for victim in victims) > 0 or has_shrunk


def _victims(device_index: int, missing: int, waiting: Entry | None = None) -> list[Entry]:
    """For a session that is `waiting`, other threads' running and loading models count too."""
    if missing <= 0:
        return []
    victims = []
    sessions = registry.open_sessions(device_index).values()
    for session in sorted(sessions, key=lambda session: session.last_used):
        available = waiting not in (None, session) if session.busy else session.loaded
        # What a session has booked stays its own, also while it is unloaded.
        if available and not (session.account.admission.booked or session.unloading_obstacle()):
            victims.append(session)
            if (missing := missing - session.account.usage().held) <= 0:
                return victims
    return []


def note_return(absence: float) -> None:
    """Warns once of models that keep being needed so many seconds after they were unloaded."""
    if absence < _QUICK_RETURN and next(_quick_returns) == _MOST_QUICK_RETURNS:
        warn(
            f"Models are being loaded over and over: {_MOST_QUICK_RETURNS} times, one was "
            f"needed within {_QUICK_RETURN} s of being unloaded, and its run had to wait. Use "
            "fewer models at a time, or give them more memory or a longer unload_after."
        )


def trim_idle_sessions(device_index: int) -> None:
    """For ONNX Runtime's arenas, from which an allocation cannot take anything back."""
    for session in registry.open_sessions(device_index).values():
        session.trim_if_idle()


class Timer:
    """Acts once the session has been idle for so long. A run only moves `last_used`."""

    def __init__(self, session: Entry, seconds: float, action: Callable[[Entry], object]) -> None:
        self._session, self._seconds, self._action = weakref.ref(session), seconds, action
        self.due = -math.inf

    def start(self, seconds: float | None = None) -> None:
        delay = min(self._seconds if seconds is None else seconds, _LONGEST_SLEEP)
        self.due = time.monotonic() + delay
        _native.call_later(hip.library(), delay, functools.partial(self._expire, self.due))

    def _expire(self, due: float) -> None:
        if due != self.due:  # it has been started again
            return
        if not (session := self._session()):
            return
        if session.busy:
            self.start(max(self._seconds, _SHORTEST_POLL))
        elif (left := session.last_used + self._seconds - time.monotonic()) > 0:
            self.start(left)
        else:
            self._action(session)


def idle_timers(session: Entry, unload_after: float) -> list[Timer]:
    """The one that trims, and then the one that unloads, if any does."""
    trim = Timer(session, TRIM_AFTER, lambda idle: idle.trim_if_idle())
    if math.isinf(unload_after):
        return [trim]
    reason = f"idle for {unload_after:g} s"
    return [trim, Timer(session, unload_after, lambda idle: idle.unload_if_idle(reason))]
