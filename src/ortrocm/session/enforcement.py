"""Decides which allocator a session gets, and says how far its limits hold."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ortrocm import settings
from ortrocm.errors import warn
from ortrocm.hardware.memory import MemoryInfo
from ortrocm.memory import process_limit
from ortrocm.memory.budget import Budget
from ortrocm.model.outline import Outline
from ortrocm.ort import c_api
from ortrocm.providers import builds
from ortrocm.providers.choice import Choice
from ortrocm.providers.trial import Trials
from ortrocm.settings import Settings
from ortrocm.sizes import format_size

log = logging.getLogger(__name__)

_GUARD_IS_OFF = "ORTROCM_GUARD=0"


@dataclass(frozen=True)
class Enforcement:
    """Each field is the reason why something is not so, or None."""

    no_guard: str | None
    no_pool: str | None
    no_limit: str | None
    trimmable_arena: bool
    partial_count: str | None

    @property
    def guarded(self) -> bool:
        return not self.no_guard

    @property
    def pooled(self) -> bool:
        return not self.no_pool

    def report(
        self, budget: Budget, memory: MemoryInfo | None, index: int
    ) -> tuple[bool, list[str]]:
        """Whether the limit is enforced, and the plan's lines. It warns of one that is not."""
        steps = [
            f"allocator: onnxruntime, because {self.no_pool}"
            if self.no_pool
            else "allocator: ortrocm"
        ]
        log.debug("%s", steps[0])
        steps += self._process_limit_steps(memory, index)
        if budget.limit is None:
            return False, steps
        # The arena's own option takes a fixed figure, and cannot follow what is free.
        gap = self.no_limit or (None if budget.cap or self.pooled else self.no_guard)
        scope = (
            "on all that the session takes from hipMalloc"
            if self.guarded
            else "on its tensors alone"
        )
        if gap and budget.cap:
            warn(f"The limit of {format_size(budget.cap)} is not enforced: {gap}.")
        return not gap, [*steps, f"not enforced: {gap}" if gap else f"enforced: {scope}"]

    def _process_limit_steps(self, memory: MemoryInfo | None, index: int) -> list[str]:
        limit = process_limit.current(index)
        if limit.unlimited:
            return []
        size = limit.bytes_of(memory.total if memory else None)
        if size and self.guarded and not self.partial_count:
            reserved = ", reserved" * process_limit.is_reserved(index)
            return [f"process limit: {format_size(size)} for all sessions on this GPU{reserved}"]
        reason = self.no_guard or self.partial_count or "the GPU's size cannot be read"
        warn(f"The process limit is not enforced: {reason}.")
        return [f"process limit: not enforced: {reason}"]


def decide(
    choice: Choice, wanted: Settings, trials: Trials, options: Any, outline: Outline
) -> Enforcement:
    if not settings.guard_enabled():
        no_guard: str | None = _GUARD_IS_OFF
    else:
        failure = trials.guard_failure()
        no_guard = failure and f"the guard cannot take effect, because {failure}"

    foreign = next(filter(None, _foreign_allocators(choice, options)), None)
    no_pool = foreign or next(filter(None, _pool_obstacles(choice, wanted, options, outline)), None)
    if not no_pool and (failure := trials.allocator_failure()):
        no_pool = f"ours cannot be put in place: {failure}"

    unseen = builds.unguarded_allocation(choice)
    no_limit = foreign or no_guard or unseen
    if no_limit == _GUARD_IS_OFF:
        no_limit = _gap_without_guard(choice, options, pooled=not no_pool)
    can_trim = all(provider.can_trim_arena(choice.amd_options) for provider in choice.amd)
    return Enforcement(
        no_guard, no_pool, no_limit, bool(no_pool) and can_trim and not foreign, unseen
    )


def _foreign_allocators(choice: Choice, options: Any) -> Iterator[str | None]:
    yield from (provider.foreign_allocator(choice.amd_options) for provider in choice.amd)
    if c_api.config_entry(options, c_api.USE_ENV_ALLOCATORS) == "1":
        yield f"{c_api.USE_ENV_ALLOCATORS} shares one arena among sessions"


def _pool_obstacles(
    choice: Choice, wanted: Settings, options: Any, outline: Outline
) -> Iterator[str | None]:
    """Most are ways to break the stream rule (csrc/memory/pool.h): one thread and stream a run."""
    if wanted.allocator == settings.STOCK_ALLOCATOR:
        yield f"{wanted.allocator_setting} says so"
    yield from (provider.allocator_obstacle(choice.amd_options) for provider in choice.amd)
    if options.execution_mode.name == "ORT_PARALLEL":
        yield "ORT_PARALLEL allocates on several threads"
    if c_api.config_entry(options, "session.node_partition_config_file"):
        yield "session.node_partition_config_file gives a run several streams"
    if all(provider.waits_for_its_kernels() for provider in choice.amd):
        return
    if not outline.readable:
        yield "the model is not in ONNX's own format, so it may have subgraphs"
    # Only a loaded model shows where its Loop went, and one on the CPU never flushes its streams.
    if outline.has_subgraphs:
        yield "a subgraph, as of If, Loop or Scan, may run on streams of its own"
    if outline.has_tuning_results:
        yield "the model's tuning results turn on kernels that write on HIP's null stream"


def _gap_without_guard(choice: Choice, options: Any, *, pooled: bool) -> str | None:
    for provider in choice.amd:
        if not provider.limits_its_arena:
            return f"{provider.name} allocates for itself, and {_GUARD_IS_OFF}"
    outside = c_api.config_entry(options, "session.use_device_allocator_for_initializers") == "1"
    if outside and not pooled:
        return f"the weights are kept outside the arena, and {_GUARD_IS_OFF}"
    return None
