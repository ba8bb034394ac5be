"""Says so when a session that was meant for the GPU runs elsewhere."""

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

from ortrocm.errors import CpuFallbackWarning, OrtRocmError, ProviderError, warn
from ortrocm.loading import registry
from ortrocm.loading.cpu_session import FORBIDS_CPU, CpuUnavailable, load_on_cpu
from ortrocm.loading.gpu_owner import GpuOwner
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.owner import Owner
from ortrocm.loading.recipe import Recipe
from ortrocm.memory.plan import Plan
from ortrocm.ort import c_api
from ortrocm.providers.options import CPU
from ortrocm.session import node_placement
from ortrocm.session.lifecycle import Lifecycle
from ortrocm.verification.failure import GpuFailure, how_to_look, migraphx_failure, provider_failure

log = logging.getLogger(__name__)


class GpuUnavailable(Exception):
    """The session can only run on the CPU. The text gives the cause and the fix."""

    def __init__(self, reason: str, kind: type[OrtRocmError] = ProviderError) -> None:
        super().__init__(reason)
        self.kind = kind


def announce(provider: str, reason: str, require_gpu: bool) -> None:
    if provider != CPU:
        log.warning("Running on %s, because %s", provider, reason)
    elif require_gpu:
        raise ProviderError(f"require_gpu is set, but {reason}")
    else:
        registry.cpu_fallbacks.add(reason)
        advice = f'Pass providers=["{CPU}"] if that is intended, or require_gpu=True for an error.'
        warn(f"Running on the CPU: {reason}\n{advice}", CpuFallbackWarning)


def obstacle(may_fall_back: bool, options: Any) -> str | None:
    """How the program has turned ONNX Runtime's own fallback off, if it has."""
    if c_api.config_entry(options, FORBIDS_CPU) == "1":
        return f"{FORBIDS_CPU} is set"
    return None if may_fall_back else "Fallback is turned off"


def move(lifecycle: Lifecycle, failed: Owner, failure: GpuFailure, forbidden: str | None) -> bool:
    """Moves a session to the CPU. False if another thread was first, or has closed it.

    `forbidden` says how the program has ruled that out, if it has.
    """
    assert isinstance(failed, GpuOwner)
    if lifecycle.has_bound:
        forbidden = forbidden or "A session that has made an IOBinding cannot move to the CPU"
    if forbidden:
        raise ProviderError(f"{forbidden}, but {failure}") from failure.__cause__
    if lifecycle.owner is not failed:
        return False
    try:
        model = failed.cpu.hand_over()
    except CpuUnavailable as unavailable:
        raise ProviderError(f"{failure}\nIt cannot move, as {unavailable}.") from unavailable
    on_cpu = Owner(model, Plan(CPU, None, None, None, False, (f"not as asked: {failure}",)))
    lifecycle.replace(lambda replaced: on_cpu, only=failed)
    return lifecycle.owner is on_cpu


@contextlib.contextmanager
def failed_compile(recipe: Recipe, may_fall_back: bool, *, unasked: bool) -> Iterator[None]:
    """A model with fixed shapes is compiled as it is loaded, before there is any feed."""
    try:
        yield
    except Exception as error:
        reason = migraphx_failure(error) or (unasked and provider_failure(error))
        if not reason or not _loads_on_the_cpu(recipe):
            raise
        reason = f"{reason}. {how_to_look(recipe, {})}"
        if forbidden := obstacle(may_fall_back, recipe.options):
            raise ProviderError(f"{forbidden}, but {reason}") from error
        raise GpuUnavailable(reason) from error


def _loads_on_the_cpu(recipe: Recipe) -> bool:
    try:
        load_on_cpu(recipe.source.first(), recipe.options, recipe.disabled_optimizers)
    except Exception as error:
        log.debug("The CPU cannot load the model either: %s", error)
        return False
    return True


def check_empty_inputs(owner: GpuOwner) -> None:
    """MIGraphX 7.1.1 compiles a declared size of 0 as 1, and a run then reads from no buffer."""
    taken = owner.cache.inputs if owner.cache else ()
    for each in owner.attributes["_inputs_meta"] if taken else ():
        if 0 in each.shape and each.name in taken:
            owner.close()
            raise GpuUnavailable(
                f"MIGraphX would read past the empty input {each.name!r}, of shape {each.shape}."
            )


def check_nodes(owner: Owner, recipe: Recipe | None, require_gpu: bool) -> None:
    """Announces a new session whose provider took no node. `recipe` is None if it is unmanaged.

    The session keeps that provider, as on stock, so that bindings to the GPU still work.
    """

    def count(model: LoadedModel, exclusive: bool) -> Counter[str]:
        if recipe:
            return node_placement.count_nodes(model, recipe)
        return node_placement.recorded(model.native, model.stock.get_session_options())

    try:
        with owner.calls:
            counts = owner.inspect(count)
        log.debug("Nodes by provider: %s", dict(counts) or "not counted")
        if counts.keys() == {CPU}:  # a model that folds to constants has no node anywhere
            plan = owner.plan
            step = f"nodes: none on the GPU, {counts[CPU]} on the CPU"
            owner.plan = dataclasses.replace(plan, _steps=(*plan._steps, step))
            reason = (
                f"{plan.provider} took no node of this model, and left {counts[CPU]} to the CPU. "
                "It lacks their operators or types; `ortrocm doctor --model MODEL` looks into it."
            )
            announce(CPU, reason, require_gpu)
    except BaseException:
        owner.close()
        raise
