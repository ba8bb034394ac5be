"""One budget for all the sessions of this process, on each GPU."""

import threading
from typing import TYPE_CHECKING

from ortrocm import settings
from ortrocm.errors import warn
from ortrocm.runtime import census
from ortrocm.sizes import Limit, format_size

if TYPE_CHECKING:
    from ortrocm._guard import Budget

_lock = threading.Lock()
_chosen: Limit | None = None
# By device index, each with the GPU's total memory.
_budgets: "dict[int, tuple[Budget, int | None]]" = {}


def set_process_limit(limit: int | float | str | None) -> None:
    """Caps all of this process's sessions together, on each GPU, those already open included.

    It takes the spellings of `memory_limit`, except "auto". None goes back to
    ORTROCM_PROCESS_LIMIT.
    """
    global _chosen
    chosen = None if limit is None else settings.parse_process_limit(limit, "process limit")
    with _lock:
        _apply(chosen or settings.process_limit())
        _chosen = chosen
    if chosen and chosen.explicit and not settings.guard_enabled():
        warn("The process limit is not enforced, because ORTROCM_GUARD=0. Unset that variable.")
    for index in list(_budgets):
        for session in census.open_sessions():
            if session.setup.device_index == index and (room(index) or 0) < 0:
                session.trim_if_idle()
        if (left := room(index) or 0) < 0:
            warn(
                f"Sessions on GPU {index} hold {format_size(-left)} more than the new process "
                "limit. They get no more memory until some are closed."
            )


def current() -> Limit:
    return _chosen or settings.process_limit()


def size(device_index: int) -> int | None:
    """The limit on a GPU that has had a guarded session."""
    return current().bytes_of(_budgets[device_index][1]) if device_index in _budgets else None


def room(device_index: int) -> int | None:
    """What the limit leaves, which is negative if it was lowered; None without one."""
    limit = size(device_index)
    return limit and limit - _budgets[device_index][0].held


def held() -> int:
    """What sessions hold on all GPUs, closed ones included."""
    return sum(budget.held for budget, _ in list(_budgets.values()))


def shared_budget(device_index: int, total: int | None) -> "Budget":
    from ortrocm._guard import Budget

    with _lock:
        budget, known_total = _budgets.get(device_index) or (Budget(), None)
        _budgets[device_index] = budget, total or known_total
        _apply(current())
    return budget


def _apply(limit: Limit) -> None:
    sizes = [(budget, limit.bytes_of(total)) for budget, total in _budgets.values()]
    for budget, size in sizes:
        budget.set_limit(size)
