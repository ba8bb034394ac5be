"""Has ONNX Runtime load a provider ahead of the user's model, and proves by a trial that the guard
and the allocator really stand in its way. Other trials tell its builds apart."""

import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy
import onnxruntime

from ortrocm import _native, installation, postponed_log
from ortrocm.hardware import libraries
from ortrocm.hardware.discovery import Gpu
from ortrocm.memory import process_limit
from ortrocm.memory.guard import install_hip_hooks
from ortrocm.model import tiny_models
from ortrocm.ort import c_api, private, variables
from ortrocm.providers.choice import HOOKED
from ortrocm.providers.options import Options
from ortrocm.providers.provider import Provider

log = postponed_log.get_logger(__name__)
T = TypeVar("T")

_lock = threading.RLock()
_proved: set[tuple[str, str]] = set()  # provider names, each with "guard" or "allocator"
_lacks: dict[tuple[str, str], bool] = {}  # by provider and option
_confuses_shapes: dict[str, bool] = {}  # by provider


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
                    # Errors in this step are not the provider's.
                    native = private.parse(self._options(), tiny_models.relu())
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

    def lacks_option(self, provider: Provider, name: str) -> bool:
        """After any other failure the session itself will show what is wrong."""
        with _lock:
            if (key := (provider.name, name)) not in _lacks:
                try:
                    self._try(lambda: self._start(provider, tiny_models.relu(), {name: "0"}))
                    _lacks[key] = False
                except Exception as error:
                    # The second wording is the Python module's own, up to 1.22.
                    if re.search("Unknown provider option|Invalid MIGraphX EP option", str(error)):
                        _lacks[key] = True
            return _lacks.get(key, False)

    def confuses_shapes(self, provider: Provider) -> bool:
        """Whether it may run the old program when only a width changes. It compiles twice."""
        if (known := _confuses_shapes.get(provider.name)) is not None:
            return known
        with _lock:
            if provider.name in _confuses_shapes:
                return _confuses_shapes[provider.name]
            try:
                confuses = not self._try(lambda: self._follows_a_new_width(provider))
                finding = "runs the old program when an input's width changes"
            except _native.Untrusted:  # the GPU is full, so it is tried again next time
                return True
            except Exception as error:
                confuses, finding = True, f"failed a trial with two widths ({error})"
            _confuses_shapes[provider.name] = confuses
        if confuses:
            log.warning(
                "This build of %s %s. So a model is loaded again for each such change, which takes "
                "time. Inputs of one size avoid that.",
                provider.name,
                finding,
            )
        return confuses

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

        def allocate() -> Any:
            native = self._start(provider, tiny_models.relu(), {}, pooled=pooled)
            binding = private.NativeBinding(native)
            binding.bind_input("x", numpy.zeros(1, numpy.float32))
            binding.synchronize_inputs()
            return native, binding

        with self._own_account(pooled=pooled) as (memory, account):
            memory.load(allocate, 0, False)
        return bool(memory.weights if pooled else account.peak)

    def _follows_a_new_width(self, provider: Provider) -> bool:
        """The narrow input is first, so that a stale program reads within the wide one."""
        native = self._start(provider, tiny_models.relu_of_rows(), {})
        narrow, wide = (numpy.ones((1, width), numpy.float32) for width in (2, 3))
        native.run(["y"], {"x": narrow}, None)
        return bool(native.run(["y"], {"x": wide}, None)[0].shape == wide.shape)

    def _start(
        self, provider: Provider, model: bytes, given: Options, *, pooled: bool = False
    ) -> Any:
        options, index = self._options(), self.gpu.device.index
        if pooled:
            c_api.ask_for_allocator(options)
        on_gpu = {provider.name: {**given, "device_id": str(index)}}
        request = (*provider.request(options, on_gpu), set[str]())
        native = private.parse(options, model)
        if pooled:
            gpu_memory = process_limit.gpu_memory(self.gpu)
            c_api.initialize_with_allocator(
                native, request, gpu_memory, index, for_plugin=provider.is_plugin
            )
        else:
            native.initialize_session(*request)
        return native

    def _try(self, trial: Callable[[], T]) -> T:
        """Hides the program's variables, which could name a cache folder or another precision."""
        with self._own_account(pooled=False) as (memory, _):
            return memory.load(lambda: variables.call_with({}, trial), 0, False)

    @contextlib.contextmanager
    def _own_account(self, *, pooled: bool) -> Iterator[tuple[_native.ModelMemory, Any]]:
        gpu_memory, account = process_limit.gpu_memory(self.gpu), _native.Account(None, False)
        try:
            yield _native.ModelMemory(gpu_memory, account, pooled, False), account
        finally:
            gpu_memory.trim(account, rest=True)

    def _options(self) -> Any:
        options = onnxruntime.SessionOptions()
        if self.per_session_threads:
            options.intra_op_num_threads = 1
        else:
            options.use_per_session_threads = False
        return options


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
