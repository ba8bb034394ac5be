"""All that it takes to load a model on an AMD GPU, the first time and again."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ortrocm.compiling import compile_cache
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.workarounds import Workarounds
from ortrocm.memory.account import SessionAccount
from ortrocm.model.source import ModelSource
from ortrocm.ort import c_api, copying, private, session_options
from ortrocm.ort import variables as ort_variables
from ortrocm.ort.versions import VERSION
from ortrocm.providers.options import CACHE_OPTIONS, CACHE_VARIABLES, Options
from ortrocm.providers.provider import Provider


@dataclass
class Recipe:
    source: ModelSource
    options: Any  # as they were when the session was made
    providers: dict[str, Options]
    managed: Sequence[Provider]
    disabled_optimizers: set[str]
    account: SessionAccount
    pooled: bool
    trimmable_arena: bool
    options_are_a_copy: bool  # if not, they are the caller's, which must not be changed
    workarounds: Workarounds
    variables: ort_variables.Variables = field(default_factory=ort_variables.current)

    # What has happened to the session since, which a model that is loaded again must show too.
    loads: int = 0
    has_run_short: bool = False
    profiling_ended: bool = False
    later_calls: list[tuple[str, tuple[Any, ...]]] = field(default_factory=list)

    cache: compile_cache.SessionCache | None = None
    withheld: dict[str, Options] = field(default_factory=dict)  # from each provider

    def __post_init__(self) -> None:
        if provider := next((p for p in self.managed if p.compiles_for_each_shape), None):
            given = self.providers[provider.name]
            self.cache = compile_cache.for_session(
                (provider.library,), given, self.source, self.account
            )
            if self.cache and not (
                self.source.reads_ep_context() or self.source.writes_ep_context()
            ):
                self._withhold_cache_folder(provider.name)

    def load(self, *, exclusive: bool) -> LoadedModel:
        serial = any(provider.compiles_for_each_shape for provider in self.managed)
        memory = self.account.new_model(pooled=self.pooled, one_run_at_a_time=serial)
        programs = self.cache.serve(memory) if self.cache else None

        def load(model: str | bytes) -> Any:
            make = functools.partial(self._make_stock, model)
            return memory.load(
                lambda: ort_variables.call_with(self.variables, make), self.source.size, exclusive
            )

        if self.loads:
            with self.source.again() as (model, files):
                stock = session_options.despite_cancellation(self.options, lambda: load(model))
        else:
            stock, files = load(self.source.first()), None
            self.source.confirm()
        self.loads += 1
        for method, arguments in self.later_calls:
            getattr(private.native_session(stock), method)(*arguments)
        dynamic = any(not isinstance(n, int) for i in stock.get_inputs() for n in i.shape or [None])
        rereads = (
            dynamic
            and self.source.outline.external_files
            and any(p.compiles_for_each_shape for p in self.managed)
        )
        return LoadedModel(
            stock,
            self.account,
            memory,
            pooled=self.pooled,
            trimmable_arena=self.trimmable_arena,
            files=files,
            programs=programs,
            weights_in_place=self.source.weights_in_place if rereads and not files else None,
            before_run=self.workarounds.for_new_model(dynamic=dynamic),
        )

    def _withhold_cache_folder(self, provider: str) -> None:
        """AMD's fork loads every program that it finds there, whichever weights it holds. It does
        so on threads of its own, where the hooks cannot tell whose call it is
        (preload_mxr_cache_from_disk in migraphx_execution_provider.cc)."""
        given = self.providers[provider]
        self.withheld[provider] = {name: given[name] for name in CACHE_OPTIONS if name in given}
        self.providers[provider] = {**given, **dict.fromkeys(self.withheld[provider], "")}
        for variable in CACHE_VARIABLES:
            self.variables.pop(variable, None)

    def _make_native(self, model: str | bytes) -> Any:
        providers = dict(self.providers)
        if self._is_frugal():
            providers.update((p.name, p.frugal(providers[p.name])) for p in self.managed)
        options = self._options_for_load()
        request = (*self.managed[0].request(options, providers), self.disabled_optimizers)
        native = private.NativeSession(options, model, isinstance(model, str), False)
        if self.pooled:
            gpu_memory, index = self.account.gpu_memory, self.account.device.index
            c_api.initialize_with_allocator(
                native,
                request,
                gpu_memory,
                index,
                for_plugin=self.managed[0].is_plugin,
                weights_on_host=self._uploads_unread_weights(),
            )
        else:
            native.initialize_session(*request)
        return native

    def _make_stock(self, model: str | bytes) -> Any:
        """As InferenceSession._create_inference_session does, but with our allocator."""
        native = self._make_native(model)
        amended = {p.name: p.amend(native, self.providers[p.name]) for p in self.managed}
        if any(options != self.providers[name] for name, options in amended.items()):
            self.providers.update(amended)
            del native  # its memory must go first
            native = self._make_native(model)

        # The native session's own options would show what ortrocm has added to them.
        added_to = self.pooled or self.managed[0].is_plugin
        stock = private.wrap(
            native, copying.copy(self.options) if added_to else native.session_options
        )
        for provider in self.managed:
            reported = stock.get_provider_options().get(provider.name, {})
            reported.update(self.withheld.get(provider.name, {}))
            provider.correct_report(reported, self.account.cap)
        return stock

    def _uploads_unread_weights(self) -> bool:
        """MIGraphX keeps the weights in its program. Up to 1.24 the built-in provider also leaves
        them as inputs of its node, so ONNX Runtime uploads a second copy that nothing reads.

        The GPU can read pinned host memory, so even a weight that is read would be right there.
        """
        return VERSION < (1, 25) and all(
            p.compiles_for_each_shape and not p.is_plugin for p in self.managed
        )

    def _is_frugal(self) -> bool:
        """An arena that doubles may have taken, for later, what the session was then refused."""
        return self.has_run_short and self.trimmable_arena

    def _options_for_load(self) -> Any:
        if not self.options_are_a_copy:
            return self.options
        options = copying.copy(self.options)
        if self.pooled:
            c_api.ask_for_allocator(options)
        if self._is_frugal():
            options.enable_mem_pattern = False
        if self.loads:
            options.optimized_model_filepath = ""  # it has been written
            if self.source.writes_ep_context():  # and so has this, which it would refuse to replace
                c_api.set_config_entry(options, "ep.context_enable", "0")
            options.enable_profiling &= not self.profiling_ended
        return options
