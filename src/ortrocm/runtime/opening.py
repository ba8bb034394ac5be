"""Makes the native session on the providers that were asked for, or says why it is on the CPU."""

import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state
from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

from ortrocm.errors import CpuFallbackWarning, OrtRocmError, ProviderError, warn
from ortrocm.hardware.device import parse_device
from ortrocm.planning.plan import Plan
from ortrocm.runtime import arrival, census, options, preparation
from ortrocm.runtime.arrival import GpuUnavailable
from ortrocm.runtime.gate import Gate
from ortrocm.runtime.gpu_session import GpuSession, Setup
from ortrocm.runtime.memory_patterns import without_memory_patterns
from ortrocm.runtime.migraphx_session import MigraphxSession
from ortrocm.runtime.options import CPU, MIGRAPHX, Options
from ortrocm.runtime.providers import HOST_PROVIDERS, Choice, choose
from ortrocm.settings import Keywords, Settings, session_settings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opened:
    plan: Plan
    gpu: GpuSession | None
    require_gpu: bool


def normalised(providers: Any, provider_options: Any) -> dict[str, Options]:
    """A copy of the request, checked by ONNX Runtime's own rules."""

    class AnyName:
        def __contains__(self, name: str) -> bool:
            return True

    providers = [providers] if isinstance(providers, str) else providers
    names, values = check_and_normalize_provider_args(providers, provider_options, AnyName())
    return dict(zip(names, values, strict=True))


def open_native(
    session: Any, request: dict[str, Options], keywords: Keywords, gate: Gate, may_fall_back: bool
) -> Opened:
    """`session` is the InferenceSession that is being made."""
    attached = not request and _has_providers(session._sess_options_initial)
    choice = Choice({}) if attached else _choose(request)
    wanted = session_settings(keywords, choice.amd_options)
    for_cpu = not (attached or choice.lacking or choice.accelerators)
    _check_settings(wanted, keywords, for_cpu)

    fallback = {CPU: request.get(CPU, {})}
    try:
        if choice.lacking:
            raise GpuUnavailable(choice.lacking)
        with _start_failures(choice, may_fall_back and not for_cpu):
            if choice.amd:
                gpu = _open_on_amd(session, choice, wanted, gate)
                return Opened(gpu.setup.plan, gpu, wanted.require_gpu)
            session._make_native(choice.providers)
        if not for_cpu:
            _check_foreign(session, wanted)
        return Opened(unmanaged_plan(session), None, wanted.require_gpu)
    except GpuUnavailable as unavailable:
        reason, kind, cause = str(unavailable), unavailable.kind, unavailable.__cause__

    if cause and not choice.amd:  # TensorRT falls back on CUDA, if that was asked for too
        fallback = {name: request.get(name, {}) for name in session._fallback_providers}
    if wanted.require_gpu and list(fallback) == [CPU]:
        raise kind(f"require_gpu is set, but {reason}") from cause
    session._make_native(fallback)
    announce_fallback(accelerator(session), reason, wanted.require_gpu)
    return Opened(unmanaged_plan(session, reason), None, wanted.require_gpu)


def announce_fallback(provider: str | None, reason: str, require_gpu: bool) -> None:
    if provider:
        log.warning("Running on %s, because %s", provider, reason)
    elif require_gpu:
        raise ProviderError(f"require_gpu is set, but {reason}")
    else:
        census.cpu_fallbacks.add(reason)
        advice = f'Pass providers=["{CPU}"] if that is intended, or require_gpu=True for an error.'
        warn(f"Running on the CPU: {reason}\n{advice}", CpuFallbackWarning)


def accelerator(session: Any) -> str | None:
    return next((name for name in session._providers if name not in HOST_PROVIDERS), None)


def unmanaged_plan(session: Any, reason: str | None = None) -> Plan:
    steps = (f"not as asked: {reason}",) if reason else ()
    return Plan(accelerator(session) or CPU, None, None, None, False, steps)


def _check_settings(wanted: Settings, keywords: Keywords, for_cpu: bool) -> None:
    """Mistakes are refused on every machine, not only on those with a GPU."""
    if wanted.names_device:
        parse_device(wanted.device, wanted.device_setting)
    if for_cpu and keywords.require_gpu is not None and wanted.require_gpu:
        raise ProviderError("require_gpu=True contradicts `providers`, which asks for the CPU.")
    if wanted.reserve and not wanted.limit.explicit and not for_cpu:
        setting = "ORTROCM_RESERVE" if keywords.reserve is None else "reserve"
        raise ValueError(f'{setting} books the memory_limit, so give one, like "6GiB" or "25%".')
    if wanted.reserve_timeout and not wanted.reserve:
        log.warning("reserve_timeout has no effect without reserve=True")


def _choose(request: Mapping[str, Options]) -> Choice:
    built_in = _pybind_state.get_available_providers()  # patch() can change the public one
    plugins = []
    if not request.keys() <= set(built_in) and hasattr(onnxruntime, "get_ep_devices"):
        plugins = [device.ep_name for device in onnxruntime.get_ep_devices()]
    return choose(request, built_in, plugins)


def _has_providers(session_options: Any) -> bool:
    return hasattr(session_options, "has_providers") and bool(session_options.has_providers())


@contextlib.contextmanager
def _start_failures(choice: Choice, may_fall_back: bool) -> Iterator[None]:
    """A provider that fails to start raises RuntimeError; a bad model raises other classes."""
    try:
        yield
    except OrtRocmError:
        raise
    except RuntimeError as error:
        if mistake := options.option_error(error, choice.providers):
            raise mistake from error
        if not may_fall_back:
            raise
        names = ", ".join(choice.accelerators) or "the provider"
        raise GpuUnavailable(
            f"{names} failed to start. Check that the driver and its libraries are the releases "
            f"that this ONNX Runtime was built for. It said: {str(error).strip()}"
        ) from error


def _open_on_amd(session: Any, choice: Choice, wanted: Settings, gate: Gate) -> GpuSession:
    admitted = arrival.arrive(choice.amd, wanted, session._model_path or session._model_bytes)
    try:
        arrival.report_problems(admitted, wanted)
        setup = preparation.prepare(choice, wanted, admitted, session._sess_options_initial)
        # A weak reference, so that deleting the session frees it without waiting for the GC.
        create = functools.partial(_make_native_on_amd, weakref.proxy(session), setup)
        if MIGRAPHX in choice.amd:
            gpu: GpuSession = MigraphxSession(setup, gate, weakref.proxy(session), create)
        else:
            gpu = GpuSession(setup, gate)
        # Metrics show it, and must be UTF-8.
        gpu.model_name = (
            os.path.basename(session._model_path or "").encode(errors="replace").decode()
        )
        gpu.open(create)
        if setup.plan.provider not in session._providers:
            raise GpuUnavailable(f"ONNX Runtime left {setup.plan.provider} out; its log says why.")
    except BaseException:
        admitted.release()
        raise
    return gpu


def _make_native_on_amd(session: Any, setup: Setup) -> Any:
    callers = session._sess_options_initial
    adjust = without_memory_patterns if setup.compact else contextlib.nullcontext
    with adjust(callers) as session_options:
        session._make_native(setup.providers, session_options)
    options.correct_report(session._provider_options, setup.plan.limit)
    return session._sess


def _check_foreign(session: Any, wanted: Settings) -> None:
    provider = accelerator(session)
    if not provider:
        raise GpuUnavailable(
            "ONNX Runtime could not start the provider; its log names what is missing."
        )
    ignored = [wanted.limit.setting] * wanted.limit.explicit
    ignored += [wanted.device_setting] * (wanted.device is not None)
    ignored += ["reserve"] * wanted.reserve
    if ignored:
        warn(f"{' and '.join(ignored)} cannot be applied to {provider}. Use its own options.")
