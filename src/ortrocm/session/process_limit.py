"""Sets one limit for all of this process's sessions."""

from ortrocm import settings
from ortrocm.errors import warn
from ortrocm.loading.unloading import trim_idle_sessions
from ortrocm.memory import process_limit
from ortrocm.sizes import format_size


def set_process_limit(limit: int | float | str | None) -> None:
    """Caps all of this process's sessions together, on each GPU, those already open included.

    It takes the spellings of `memory_limit`. "auto" is what is free now, or on another GPU when the
    first session is made there. None goes back to ORTROCM_PROCESS_LIMIT.
    """
    chosen = None if limit is None else settings.parse_process_limit(limit, "process limit")
    process_limit.choose(chosen)
    if chosen and not chosen.unlimited and not settings.guard_enabled():
        warn("The process limit is not enforced, because ORTROCM_GUARD=0. Unset that variable.")
    for index in process_limit.excess():
        trim_idle_sessions(index)
    for index, amount in process_limit.excess().items():
        warn(
            f"Sessions on GPU {index} hold {format_size(amount)} more than the new process "
            "limit. They get no more memory until some are closed."
        )
