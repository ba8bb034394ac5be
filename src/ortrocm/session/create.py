"""Makes a session, top to bottom: its providers, its GPU, its limit, its allocator, its model."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import onnxruntime

from ortrocm import _native, settings
from ortrocm.errors import (
    NoDeviceError,
    OrtRocmError,
    OutOfMemoryError,
    ProbeError,
    ProviderError,
    warn,
)
from ortrocm.hardware import hip, libraries
from ortrocm.hardware.device import Device, parse_device
from ortrocm.hardware.discovery import survey
from ortrocm.hardware.memory import MemoryInfo, memory_info
from ortrocm.loading import registry
from ortrocm.loading.gpu_owner import GpuOwner
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.owner import Owner
from ortrocm.loading.recipe import Recipe
from ortrocm.loading.workarounds import Workarounds
from ortrocm.memory import out_of_memory, process_limit
from ortrocm.memory.account import SessionAccount
from ortrocm.memory.budget import compute_budget
from ortrocm.memory.plan import Plan
from ortrocm.model.source import ModelSource
from ortrocm.ort import copying, private
from ortrocm.providers import builds, installed, options, precision
from ortrocm.providers.choice import HOST_PROVIDERS, Choice
from ortrocm.providers.options import CPU, Options
from ortrocm.providers.trial import Trials, loading_problem
from ortrocm.session import amd_options, cpu_fallback, enforcement, node_placement, padding
from ortrocm.session.compile_gate import CompileGate
from ortrocm.session.cpu_fallback import GpuUnavailable
from ortrocm.session.steps import Steps
from ortrocm.settings import Keywords, Settings, session_settings
from ortrocm.sharing import admission
from ortrocm.sharing.admission import Admission
from ortrocm.verification.check import AnswerCheck

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Request:
    """What the caller of InferenceSession or set_providers has asked for."""

    model: str | bytes
    options: Any
    providers: dict[str, Options]
    keywords: Keywords
    disabled_optimizers: set[str]
    read_config_from_model: bool
    may_fall_back: bool


def create(request: Request, replaced: Owner | None = None) -> Owner:
    if setting := settings.cpu_setting(request.keywords.device):
        request = _for_cpu_alone(request, setting)
    attached = not request.providers and copying.has_providers(request.options)
    choice = installed.resolve(request.providers, request.options)
    wanted = installed.on_attached_gpu(
        session_settings(request.keywords, choice.amd_options), choice
    )
    for_cpu = not (attached or choice.lacking or choice.accelerators)
    _check_settings(wanted, request.keywords, for_cpu)
    try:
        if choice.lacking:
            raise GpuUnavailable(choice.lacking)
        with _start_failures(choice, request.may_fall_back and not for_cpu):
            if choice.amd:
                return _create_on_amd(request, choice, wanted, replaced)
            recording = request.options if for_cpu else node_placement.with_record(request.options)
            owner = create_unmanaged(replace(request, options=recording), choice.providers)
        if not choice.providers and (unseen := copying.obstacle(request.options)):
            _add_to_plan(owner, f"not managed: the session options cannot be copied: {unseen}")
        # Options that lead to the CPU have asked for it, by a policy or a device.
        on_cpu_by_choice = for_cpu or (attached and not wanted.require_gpu)
        if owner.plan.provider != CPU or not on_cpu_by_choice:
            _check_foreign(owner.plan.provider, wanted)
            cpu_fallback.check_nodes(owner, None, wanted.require_gpu)
        return owner
    except GpuUnavailable as unavailable:
        reason, kind, cause = str(unavailable), unavailable.kind, unavailable.__cause__

    names = fallback_providers(choice.providers) if cause else [CPU]
    if wanted.require_gpu and names == [CPU]:
        raise kind(f"require_gpu is set, but {reason}") from cause
    owner = create_unmanaged(request, {n: request.providers.get(n, {}) for n in names}, reason)
    cpu_fallback.announce(owner.plan.provider, reason, wanted.require_gpu)
    return owner


def create_unmanaged(request: Request, providers: dict[str, Options], reason: str = "") -> Owner:
    """On the CPU, or a provider that ortrocm passes through. `reason`: why it is not as asked."""
    loading = request.disabled_optimizers, request.read_config_from_model
    stock = private.create_stock(request.model, request.options, providers, *loading)
    provider = next((name for name in stock.get_providers() if name not in HOST_PROVIDERS), CPU)
    steps = (f"not as asked: {reason}",) if reason else ()
    return Owner(LoadedModel(stock), Plan(provider, None, None, None, False, steps))


def _for_cpu_alone(request: Request, setting: str) -> Request:
    """A keyword that asks for the CPU beats ORTROCM_REQUIRE_GPU, as `providers` does."""
    by_keyword = request.keywords.require_gpu is not None
    if session_settings(request.keywords, {}).require_gpu and (by_keyword or setting != "device"):
        required = "require_gpu=True" if by_keyword else "ORTROCM_REQUIRE_GPU"
        raise ProviderError(f"{setting}='cpu' contradicts {required}. Leave one of them out.")
    if copying.has_providers(request.options):
        raise ValueError(
            f"{setting}='cpu' cannot be applied: the session options have providers attached, and "
            "nothing can take those out. Pass options without them."
        )
    if others := [name for name in request.providers if name != CPU]:
        log.info("%s='cpu' leaves out %s", setting, ", ".join(others))
    return replace(request, providers={CPU: request.providers.get(CPU, {})})


def fallback_providers(providers: Any) -> list[str]:
    """As in stock, TensorRT falls back on CUDA if that was asked for too."""
    has_tensorrt = any("tensorrt" in name.lower() for name in providers)
    return [options.CUDA, CPU] if has_tensorrt and options.CUDA in providers else [CPU]


def plugins() -> list[str]:
    return [device.ep_name for device in getattr(onnxruntime, "get_ep_devices", list)()]


def _check_settings(wanted: Settings, keywords: Keywords, for_cpu: bool) -> None:
    """Mistakes are refused on every machine, not only on those with a GPU."""
    if wanted.names_device:
        parse_device(wanted.device, wanted.device_setting)
    if for_cpu and keywords.require_gpu is not None and wanted.require_gpu:
        raise ProviderError("require_gpu=True contradicts `providers`, which asks for the CPU.")
    books = wanted.reserve and not for_cpu
    if books and not wanted.limit.explicit and process_limit.current().unlimited:
        setting = "ORTROCM_RESERVE" if keywords.reserve is None else "reserve"
        raise ValueError(
            f'{setting} books the memory_limit, so give one, like "6GiB" or "25%". To book once '
            "for all of this process's models, set ORTROCM_PROCESS_LIMIT."
        )
    if wanted.reserve_timeout and not wanted.reserve:
        log.warning("reserve_timeout has no effect without reserve=True")


@contextlib.contextmanager
def _start_failures(choice: Choice, may_fall_back: bool) -> Iterator[None]:
    """A provider that fails to start raises RuntimeError; a bad model raises other classes."""
    try:
        yield
    except OrtRocmError:
        raise
    except (RuntimeError, private.EPFail) as error:
        if mistake := options.option_error(error, choice.by_dialect):
            raise mistake from error
        if not may_fall_back or isinstance(error, private.EPFail):  # as for a failed compile
            raise
        names = ", ".join(choice.accelerators) or "the provider"
        raise GpuUnavailable(
            f"{names} failed to start. Check that the driver and its libraries are the releases "
            f"that this ONNX Runtime was built for. It said: {str(error).strip()}"
        ) from error


def _check_foreign(provider: str, wanted: Settings) -> None:
    if provider == CPU:
        raise GpuUnavailable(
            "ONNX Runtime could not start the provider; its log names what is missing."
        )
    ignored = [wanted.limit.setting] * wanted.limit.explicit
    ignored += [wanted.device_setting] * (wanted.device is not None)
    ignored += ["reserve"] * wanted.reserve
    ignored += ["unload_after"] * math.isfinite(wanted.unload_after)
    if ignored:
        warn(f"{' and '.join(ignored)} cannot be applied to {provider}. Use its own options.")


def _create_on_amd(
    request: Request, choice: Choice, wanted: Settings, replaced: Owner | None
) -> Owner:
    _start_hip(choice, wanted)
    session_options, is_copy = amd_options.prepare(request, choice)
    source = ModelSource(request.model, session_options)
    admitted = _admit(wanted, request.keywords, source.size, replaced)
    try:
        device = admitted.gpu.device
        log.debug(
            "%s goes on %s (%s=%r)",
            source.name or "A model",
            device,
            wanted.device_setting,
            wanted.device,
        )
        trials = Trials(
            choice.amd, admitted.gpu, getattr(session_options, "use_per_session_threads", True)
        )
        if problem := trials.load(guarded=settings.guard_enabled()):
            raise GpuUnavailable(problem)
        choice, awaited_stream = builds.without_lacking_options(choice, trials)
        for caveat in filter(None, (p.caveat(device, session_options) for p in choice.amd)):
            warn(caveat)

        enforced_by = enforcement.decide(choice, wanted, trials, session_options, source.outline)
        memory = _read_memory(device)  # after the trials, in which HIP takes memory for itself
        budget = compute_budget(
            wanted.limit,
            memory,
            promised=admitted.promised,
            booked=admitted.booked,
            counted=admitted.gpu.gauge is not None,
        )
        log.debug("On %s, %s", device, budget.steps[-1])
        enforced, steps = enforced_by.report(budget, memory, device.index)

        providers = dict(choice.providers)
        arena_limit = None if enforced_by.guarded or enforced_by.pooled else budget.cap
        providers.update(
            (p.name, p.attach(providers[p.name], device, arena_limit)) for p in choice.amd
        )
        recipe = Recipe(
            source,
            session_options,
            providers,
            choice.amd,
            request.disabled_optimizers,
            SessionAccount(admitted, budget, memory, enforced_by.guarded),
            enforced_by.pooled,
            enforced_by.trimmable_arena,
            is_copy,
            Workarounds(builds.shape_trial(choice, trials), awaited_stream),
        )
        if awaited_stream:
            steps.append(f"{options.USER_STREAM}: not in this build, so runs wait for that stream")
        name = choice.amd[0].name
        if choice.amd[0].compiles_for_each_shape:
            steps.append(f"precision: {precision.describe(providers[name])}")
        if recipe.cache:
            steps.append(recipe.cache.note_on_weights())
        plan = Plan(name, device, memory, budget.limit, enforced, (*budget.steps, *steps))
        unasked = _is_on_migraphx_unasked(request, choice)
        cache = recipe.cache
        gate = CompileGate(recipe, cache, cpu_wanted=wanted.cpu_while_compiling) if cache else None
        with (
            cpu_fallback.failed_compile(recipe, request.may_fall_back, unasked=unasked),
            gate.first_load() if gate else contextlib.nullcontext(),
        ):
            owner = GpuOwner(recipe, plan, wanted.name, wanted.unload_after)
    except BaseException:
        admitted.release()
        raise
    hip.library().clear_error()  # without the guard, the provider's own failed query leaves one
    if name not in owner.attributes["_providers"]:
        owner.close()
        raise GpuUnavailable(f"ONNX Runtime left {name} out; its log says why.")
    for p in choice.amd:
        if line := p.explain_amendment(choice.providers[p.name], recipe.providers[p.name]):
            _add_to_plan(owner, line)
    if unasked:
        cpu_fallback.check_empty_inputs(owner)
    cpu_fallback.check_nodes(owner, recipe, wanted.require_gpu)
    if choice.amd[0].compiles_for_each_shape or wanted.verify:
        compares = wanted.verify is not False
        check = AnswerCheck(recipe, owner.cpu, owner.attributes, compares=compares, unasked=unasked)
        padder = padding.padder_for(recipe, owner.attributes["_inputs_meta"], wanted=wanted.pad)
        owner.steps = Steps(padder, gate, check)
    return owner


def _add_to_plan(owner: Owner, line: str) -> None:
    owner.plan = replace(owner.plan, _steps=(*owner.plan._steps, line))


def _is_on_migraphx_unasked(request: Request, choice: Choice) -> bool:
    named = choice.attached_gpu is not None or choice.amd[0].name in request.providers
    return choice.amd[0].compiles_for_each_shape and not named


def _start_hip(choice: Choice, wanted: Settings) -> None:
    if hip.forked():
        raise ProviderError(f"Cannot make a GPU session: {hip.FORKED}. {hip.FORK_ADVICE}")
    has_hip = libraries.load_providers_hip()
    found = survey()
    if not found.gpus:
        # Programs written for one GPU pass device_id 0 without meaning a particular one.
        any_gpu = wanted.auto_device or (wanted.device_setting, wanted.device) == ("device_id", "0")
        if wanted.device is not None and not any_gpu:
            found.find(wanted.device, wanted.device_setting)
        raise GpuUnavailable(found.describe(), NoDeviceError)
    if not has_hip:
        raise GpuUnavailable(loading_problem(choice.amd[0]))
    try:
        hip.start()  # the ROCm provider aborts the process if it is loaded while HIP finds no GPU
    except _native.Failure as failure:
        raise GpuUnavailable(
            f"the kernel lists a GPU, but HIP does not start: {failure}. Check that this ROCm "
            f"release supports {found.devices[0].arch} and the loaded amdgpu driver."
        ) from None


def _admit(
    wanted: Settings, keywords: Keywords, model_size: int, replaced: Owner | None
) -> Admission:
    if wanted.auto_device:
        gpus = admission.candidates()
    elif wanted.device is None:
        gpus = admission.candidates()[:1]
    else:
        gpus = [survey().find(wanted.device, wanted.device_setting)]
    home = registry.devices_in_use()
    # The old claim stays until the new model is there, so a booking never lapses.
    old_claim = replaced.account.admission if isinstance(replaced, GpuOwner) else None
    request = admission.Request(gpus, wanted.limit, model_size, home, replaces=old_claim)
    try:
        admitted = process_limit.admit(request, wanted, keywords)
    except OutOfMemoryError as refusal:
        error = out_of_memory.create(str(refusal))
        vars(error).update(vars(refusal))
        raise error from None
    if admitted.problems and wanted.auto_device:
        warn(admitted.caveat)
    elif admitted.problems:  # with no ledger at all, nobody has a booking that this one could take
        log.log(logging.WARNING if admitted.holding else logging.INFO, "%s", admitted.caveat)
    return admitted


def _read_memory(device: Device) -> MemoryInfo | None:
    try:
        return memory_info(device)
    except ProbeError as error:
        warn(f"{error}\nThe session has no limit unless memory_limit gives one in bytes.")
        return None
