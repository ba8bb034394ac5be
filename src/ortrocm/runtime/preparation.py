"""Works out a session's limit and provider options, once it has a GPU."""

import contextlib
import logging
from typing import Any

from ortrocm import settings
from ortrocm.errors import ProbeError, warn
from ortrocm.hardware.device import Device
from ortrocm.hardware.memory import MemoryInfo, memory_info
from ortrocm.planning.admission import Admission
from ortrocm.planning.budget import Budget, compute_budget
from ortrocm.planning.plan import Plan
from ortrocm.runtime import options, out_of_memory, process_limit
from ortrocm.runtime.gpu_session import Setup
from ortrocm.runtime.options import MIGRAPHX, ROCM, Options
from ortrocm.runtime.providers import Choice
from ortrocm.settings import Settings
from ortrocm.sizes import MIB, format_size

log = logging.getLogger(__name__)

_EXACT = "kSameAsRequested"
_GUARD_IS_OFF = "ORTROCM_GUARD=0"


def prepare(choice: Choice, wanted: Settings, admitted: Admission, session_options: Any) -> Setup:
    device = admitted.gpu.device
    unguarded = _engage_guard(choice.amd, device)
    memory = _read_memory(device)
    budget = _budget(wanted, admitted, memory)

    given = choice.amd_options
    own_allocator = _own_allocator(given, session_options)
    trimmable = not options.is_on(given.get("enable_hip_graph")) and not own_allocator
    providers = dict(choice.providers)
    for name in choice.amd:
        providers[name] = options.without_settings(providers[name])
        providers[name]["device_id"] = str(device.index)
    if rocm := providers.get(ROCM):
        rocm["gpu_mem_limit"] = str(budget.limit or 2**64 - 1)
        # Without the guard nothing notices an exact arena piling up blocks, except a limit.
        if trimmable and (wanted.limit.explicit or not unguarded):
            rocm.setdefault("arena_extend_strategy", _EXACT)

    gap = own_allocator or _enforcement_gap(choice.amd, unguarded, session_options)
    steps = [*budget.steps, *_process_limit_steps(memory, unguarded)]
    if budget.limit:
        scope = (
            "on the arena alone" if unguarded else "on all that the session takes from hipMalloc"
        )
        steps.append(f"not enforced: {gap}" if gap else f"enforced: {scope}")
        if gap and wanted.limit.explicit:
            warn(f"The limit of {format_size(budget.limit)} is not enforced: {gap}.")

    account = None
    if not unguarded:
        from ortrocm._guard import Account

        shared = process_limit.shared_budget(device.index, memory.total if memory else None)
        account = Account(budget.limit, shared)
        if admitted.holding:
            admitted.holding.follow(account, at_once=bool(admitted.booked))
    enforced = bool(budget.limit) and not gap
    return Setup(
        plan=Plan(choice.amd[0], device, memory, budget.limit, enforced, tuple(steps)),
        providers=providers,
        account=account,
        admission=admitted,
        compact=trimmable and providers.get(ROCM, {}).get("arena_extend_strategy") == _EXACT,
        trimmable=trimmable,
    )


def _engage_guard(providers: tuple[str, ...], device: Device) -> str | None:
    """Returns why there is no guard, if there is none."""
    if not settings.guard_enabled():
        return _GUARD_IS_OFF
    from ortrocm.runtime import guard

    problem = guard.engage(providers, device.index)
    return problem and f"the guard cannot take effect, because {problem}"


def _read_memory(device: Device) -> MemoryInfo | None:
    try:
        return memory_info(device)
    except ProbeError as error:
        warn(f"{error}\nThe session has no limit unless memory_limit gives one in bytes.")
        return None


def _budget(wanted: Settings, admitted: Admission, memory: MemoryInfo | None) -> Budget:
    device = admitted.gpu.device
    budget = compute_budget(
        wanted.limit, memory, promised=admitted.promised, booked=admitted.booked
    )
    if budget.limit is not None and budget.limit < MIB:
        lines = "\n  ".join([f"Out of memory on {device}.", *budget.steps])
        raise out_of_memory.create(f"{lines}\nClose other programs on it, or choose another GPU.")
    if budget.lowered:
        log.warning("On %s, %s", device, budget.steps[-1])
    return budget


def _own_allocator(given: Options, session_options: Any) -> str | None:
    if options.is_on(given.get("gpu_external_alloc")):
        return "gpu_external_alloc takes the memory from another allocator"
    if _configured(session_options, "session.use_env_allocators"):
        return "session.use_env_allocators shares one arena among sessions"
    return None


def _enforcement_gap(
    providers: tuple[str, ...], unguarded: str | None, session_options: Any
) -> str | None:
    if unguarded != _GUARD_IS_OFF:
        return unguarded
    if MIGRAPHX in providers:
        return f"MIGraphX ignores its limit option, and {_GUARD_IS_OFF}"
    if _configured(session_options, "session.use_device_allocator_for_initializers"):
        return f"the weights are kept outside the arena, and {_GUARD_IS_OFF}"
    return None


def _process_limit_steps(memory: MemoryInfo | None, unguarded: str | None) -> list[str]:
    limit = process_limit.current()
    if not limit.explicit:
        return []
    size = limit.bytes_of(memory.total if memory else None)
    if size and not unguarded:
        return [f"process limit: {format_size(size)} for all sessions on this GPU"]
    reason = unguarded or "the GPU's size cannot be read"
    warn(f"The process limit is not enforced: {reason}.")
    return [f"process limit: not enforced: {reason}"]


def _configured(session_options: Any, key: str) -> bool:
    with contextlib.suppress(RuntimeError):  # that is how it says "not set"
        return session_options is not None and session_options.get_session_config_entry(key) == "1"
    return False
