"""Recognises ONNX Runtime's out-of-memory errors, and explains them."""

import functools
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ortrocm.errors import OrtRocmError, OutOfMemoryError
from ortrocm.hardware.memory import MemoryInfo, memory_info
from ortrocm.planning.plan import Plan
from ortrocm.runtime import census, process_limit
from ortrocm.sizes import format_size

if TYPE_CHECKING:
    from ortrocm._guard import Account

_OVER_ARENA_LIMIT = re.compile(r"is smaller than requested bytes of (\d+)")
_ALLOCATION_FAILED = re.compile(r"Failed to allocate memory for requested buffer of size (\d+)")
_HIP_FAILED = re.compile(r"HIP failure 2\b")
_LIBRARY_FAILED = re.compile(r"Failed to call function|MIOPEN failure|BLAS failure")
_IMPLAUSIBLE = 4  # times the GPU's size


@dataclass(frozen=True)
class Shortage:
    request: int | None
    in_library: bool = False  # MIGraphX, MIOpen or rocBLAS gave up, not the arena

    def is_implausible(self, memory: MemoryInfo | None) -> bool:
        return bool(self.request and memory and self.request > _IMPLAUSIBLE * memory.total)


def recognise(error: Exception, account: "Account | None") -> Shortage | None:
    text = str(error)
    if match := _OVER_ARENA_LIMIT.search(text):
        return Shortage(int(match[1]))
    if match := _ALLOCATION_FAILED.search(text):
        # The host's arena fails with the same words.
        return None if account and not account.refused else Shortage(int(match[1]))
    if _HIP_FAILED.search(text):
        return Shortage(account.refused or None if account else None)
    if account and account.starved and _LIBRARY_FAILED.search(text):
        return Shortage(None, in_library=True)
    return None


def explain(shortage: Shortage, plan: Plan, held: int | None, error: Exception) -> OutOfMemoryError:
    try:
        memory = memory_info(plan.device or 0)
        figures = f"{format_size(memory.free)} free of {format_size(memory.total)}"
    except OrtRocmError:
        memory, figures = None, "cannot be read"
    shared = process_limit.current().bytes_of(memory.total if memory else None)
    request = format_size(shortage.request) if shortage.request else "of a size not reported"
    lines = [
        f"Out of memory on {plan.device}.",
        f"request: {request}",
        f"limit: {format_size(plan.limit) if plan.limit else 'none'}",
        *([f"process limit: {format_size(shared)}"] if shared else []),
        *([f"held by this session: {format_size(held)}"] if held is not None else []),
        f"GPU memory: {figures}",
    ]
    if shortage.is_implausible(memory):
        advice = (
            "The request is far above this GPU's size, so it is likely a fault in the provider, "
            "not a limit set too low. Check the inputs' shapes, then try another provider or "
            "release of ONNX Runtime."
        )
    else:
        advice = (
            "Try a smaller batch or input, a higher limit, or closing other sessions and programs "
            "on this GPU. `ortrocm bench MODEL` measures what a model needs."
        )
    return create("\n".join(["\n  ".join(lines), advice, f"ONNX Runtime said: {error}"]))


def create(message: str) -> OutOfMemoryError:
    """An OutOfMemoryError that handlers written for ONNX Runtime's errors catch too."""
    census.out_of_memory_errors.add(message)
    return _restore(message)


def _restore(*args: object) -> OutOfMemoryError:
    return _compatible_class()(*args)


@functools.cache
def _compatible_class() -> type[OutOfMemoryError]:
    try:
        from onnxruntime.capi._pybind_state import Fail, RuntimeException
    except ImportError:  # unpickled in a process without ONNX Runtime
        return OutOfMemoryError

    def reduce(error: Exception) -> tuple[Any, ...]:
        return _restore, error.args, vars(error)

    members = {"__module__": "ortrocm", "__reduce__": reduce}
    return type("OutOfMemoryError", (OutOfMemoryError, Fail, RuntimeException), members)
