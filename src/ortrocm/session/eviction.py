"""Unloads the process's idle models, least recently used first, for one that is short of memory."""

import time

from ortrocm._native import Refusal
from ortrocm.memory.out_of_memory import Shortage
from ortrocm.session import registry
from ortrocm.session.registry import Entry

# Seconds for which a call that would otherwise fail waits for a running model to become idle.
_PATIENCE, _POLL = 5, 0.002


def make_room_to_load(session: Entry, weights: int) -> None:
    """Spares a load that would be refused halfway."""
    account = session.account
    if weights <= (account.cap or weights):
        evict(account.device.index, weights - account.room())


def relieve(session: Entry, shortage: Shortage, *, patient: bool) -> bool:
    """After a refusal. Whether memory has been freed, so that another try is worth while."""
    account = session.account
    if shortage.cause == Refusal.Cause.SESSION_LIMIT or (account.cap and not shortage.cause):
        return False
    account.trim()  # or its idle blocks would count both as held and as room
    most = account.usage().held + account.room()
    missing = (shortage.held or 0) + (shortage.requested or 0) - most
    if not patient:
        return evict(account.device.index, missing)
    # The driver can refuse what seems to fit.
    deadline, missing = time.monotonic() + _PATIENCE, max(missing, 1)
    while not evict(account.device.index, missing):
        if time.monotonic() > deadline or not _victims(account.device.index, missing, session):
            return False
        time.sleep(_POLL)
    return True


def evict(device_index: int, missing: int) -> bool:
    """Whether any model was unloaded. None is, unless together they hold the missing bytes."""
    reason = "another model needs its memory"
    return sum(victim.unload_if_idle(reason) for victim in _victims(device_index, missing)) > 0


def _victims(device_index: int, missing: int, waiting: Entry | None = None) -> list[Entry]:
    """For a session that is `waiting`, other threads' running models count too."""
    if missing <= 0:
        return []
    victims = []
    sessions = registry.open_sessions(device_index).values()
    for session in sorted(sessions, key=lambda session: session.last_used):
        available = session is not waiting if waiting else not session.busy
        # What a session has booked stays its own, also while it is unloaded.
        if not (available and session.loaded) or session.account.admission.booked:
            continue
        if not session.unloading_obstacle():
            victims.append(session)
            if (missing := missing - session.account.usage().held) <= 0:
                return victims
    return []
