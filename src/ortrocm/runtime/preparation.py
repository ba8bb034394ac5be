"""Gets a GPU ready for a session: the provider, the device, the limit and the options."""

import contextlib
import logging
from typing import Any

from ortrocm import _native, settings
from ortrocm.errors import NoDeviceError, OrtRocmError, ProbeError, ProviderError, warn
from ortrocm.hardware import hip, libraries
from ortrocm.hardware.device import Device
from ortrocm.hardware.discovery import survey
from ortrocm.hardware.memory import MemoryInfo, memory_info
from ortrocm.planning.budget import Budget, compute_budget
from ortrocm.planning.placement import preferred
from ortrocm.planning.plan import Plan
from ortrocm.runtime import options, out_of_memory, process_limit, provider_library
from ortrocm.runtime.gpu_session import Setup
from ortrocm.runtime.options import MIGRAPHX, ROCM, Options
from ortrocm.runtime.providers import Choice
from ortrocm.settings import Settings
from ortrocm.sizes import MIB, format_size

log = logging.getLogger(__name__)

_EXACT = "kSameAsRequested"
_GUARD_IS_OFF = "ORTROCM_GUARD=0"


class GpuUnavailable(Exception):
    """The session can only run on the CPU. The text gives the cause and the fix."""

    def __init__(self, reason: str, kind: type[OrtRocmError] = ProviderError) -> None:
        super().__init__(reason)
        self.kind = kind


def prepare(choice: Choice, wanted: Settings, session_options: Any) -> Setup:
    _start(choice.amd, wanted)
    device = _chosen_device(wanted)
    unguarded = _engage_guard(choice.amd, device)
    memory = _read_memory(device)
    budget = _budget(wanted, device, memory)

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
    enforced = bool(budget.limit) and not gap
    return Setup(
        plan=Plan(choice.amd[0], device, memory, budget.limit, enforced, tuple(steps)),
        device_index=device.index,
        providers=providers,
        account=account,
        compact=trimmable and providers.get(ROCM, {}).get("arena_extend_strategy") == _EXACT,
        trimmable=trimmable,
    )


def _start(providers: tuple[str, ...], wanted: Settings) -> None:
    if hip.forked():
        raise ProviderError(f"Cannot make a GPU session: {hip.FORKED}. {hip.FORK_ADVICE}")
    has_hip = libraries.load_providers_hip()
    found = survey()
    if not found.gpus:
        # Programs written for one GPU pass device_id 0 without meaning a particular one.
        if wanted.device is not None and (wanted.device_setting, wanted.device) != (
            "device_id",
            "0",
        ):
            found.find(wanted.device, wanted.device_setting)
        raise GpuUnavailable(found.describe(), NoDeviceError)
    try:
        # The ROCm provider aborts the process if it is loaded while HIP finds no GPU.
        if has_hip:
            hip.library().devices()
    except _native.Failure as failure:
        raise GpuUnavailable(
            f"the kernel lists a GPU, but HIP does not start: {failure}. Check that this ROCm "
            f"release supports {found.devices[0].arch} and the loaded amdgpu driver."
        ) from None
    for provider in providers:
        if problem := provider_library.load(provider):
            raise GpuUnavailable(
                f"{provider} cannot be loaded: {problem}. Install the ROCm release that this "
                "ONNX Runtime was built for, or the wheel that was built for your ROCm."
            )
    hip.start()


def _chosen_device(wanted: Settings) -> Device:
    found = survey()
    if wanted.device is None:
        return preferred(found.devices)[0]
    return found.find(wanted.device, wanted.device_setting).device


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


def _budget(wanted: Settings, device: Device, memory: MemoryInfo | None) -> Budget:
    budget = compute_budget(wanted.limit, memory)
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
