"""Has ONNX Runtime load a provider ahead of the user's model, and proves by a trial that the guard
and the allocator really stand in its way."""

import contextlib
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import onnxruntime
from onnxruntime.capi import _pybind_state

from ortrocm import _native, installation
from ortrocm.hardware import libraries
from ortrocm.hardware.discovery import Gpu
from ortrocm.memory import process_limit
from ortrocm.memory.guard import install_hip_hooks
from ortrocm.model import tiny_models
from ortrocm.ort import c_api
from ortrocm.providers.choice import HOOKED
from ortrocm.providers.provider import Provider

_lock = threading.RLock()
_proved: set[tuple[str, str]] = set()  # provider names, each with "guard" or "allocator"


@dataclass(frozen=True)
class Trials:
    providers: Sequence[Provider]
    gpu: Gpu
    per_session_threads: bool  # once a program has set global thread pools, all sessions use them

    def load(self, *, guarded: bool) -> str | None:
        """Says what is wrong if a provider cannot be loaded. Only ONNX Runtime can load one."""
        with _lock:
            if guarded:  # first, since the provider asks hipMemGetInfo as it starts
                install_hip_hooks(HOOKED)
            for provider in self.providers:
                if problem := provider.register(self.gpu.device):
                    return problem
                if not libraries.loaded(provider.library):
                    native = _new_session(self._options())  # its errors are not the provider's
                    options = {
                        **dict(provider.only_to_load),
                        "device_id": str(self.gpu.device.index),
                    }
                    with contextlib.suppress(Exception):
                        native.initialize_session([provider.name], [options], set())
                if not libraries.loaded(provider.library):
                    return loading_problem(provider)
        return None

    def guard_failure(self) -> str | None:
        with _lock:
            return install_hip_hooks(HOOKED) or self._prove("guard")

    def allocator_failure(self) -> str | None:
        with _lock:
            return c_api.obstacle() or self._prove("allocator")

    def _prove(self, part: str) -> str | None:
        for provider in self.providers:
            if (provider.name, part) in _proved:
                continue
            try:
                if not self._sees_allocation(provider, pooled=part == "allocator"):
                    return "it did not see the provider's allocations"
            except _native.Untrusted:  # the GPU is full, as the session will find too
                continue
            except Exception as error:
                return f"its trial failed: {error}"
            _proved.add((provider.name, part))
        return None

    def _sees_allocation(self, provider: Provider, *, pooled: bool) -> bool:
        """Binding an input makes a provider allocate, and neither compiles nor runs anything."""
        gpu_memory, account = process_limit.gpu_memory(self.gpu), _native.Account(None, False)
        memory = _native.ModelMemory(gpu_memory, account, pooled, False)

        def allocate() -> Any:
            options = self._options()
            if pooled:
                c_api.ask_for_allocator(options)
            on_gpu = {provider.name: {"device_id": str(self.gpu.device.index)}}
            request = (*provider.request(options, on_gpu), set[str]())
            native = _new_session(options)
            if pooled:
                c_api.initialize_with_allocator(
                    native,
                    request,
                    gpu_memory,
                    self.gpu.device.index,
                    for_plugin=provider.is_plugin,
                )
            else:
                native.initialize_session(*request)
            binding = _pybind_state.SessionIOBinding(native)
            binding.bind_input("x", numpy.zeros(1, numpy.float32))
            binding.synchronize_inputs()
            return native, binding

        try:
            memory.load(allocate, 0, False)
        finally:
            gpu_memory.trim(account, rest=True)
        return bool(memory.weights if pooled else account.peak)

    def _options(self) -> Any:
        options = onnxruntime.SessionOptions()
        if self.per_session_threads:
            options.intra_op_num_threads = 1
        else:
            options.use_per_session_threads = False
        return options


def _new_session(options: Any) -> Any:
    return _pybind_state.InferenceSession(options, tiny_models.relu(), False, False)


def loading_problem(provider: Provider) -> str:
    """ONNX Runtime only logs the loader's message, so this asks the loader again."""
    if provider.is_plugin:
        return f"AMD's plugin cannot be loaded: its HIP is not found. {installation.PLUGIN_ADVICE}"
    try:
        _native.load_library(f"{installation.package_folder()}/capi/{provider.library}")
        problem = "ONNX Runtime did not load it"
    except _native.Failure as failure:
        problem = str(failure).removeprefix("cannot load the library: ")
    return (
        f"{provider.name} cannot be loaded: {problem}. Install the ROCm release that this "
        "ONNX Runtime was built for, or the wheel that was built for your ROCm."
    )


os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]
