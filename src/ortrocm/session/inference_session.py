"""The drop-in InferenceSession."""

import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar, cast

from ortrocm.compiling.stats import CompileStats
from ortrocm.errors import ProviderError
from ortrocm.hardware.device import Device
from ortrocm.loading import runs
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.owner import Owner
from ortrocm.memory.out_of_memory import forbid_repeating
from ortrocm.memory.plan import MemoryUsage, Plan
from ortrocm.ort import private
from ortrocm.ort.private import Stock
from ortrocm.providers.options import CPU, MIGRAPHX_FAILED, normalised
from ortrocm.session import (
    cpu_fallback,
    create,
    io_binding,
    native_session,
    run_async,
    warming,
)
from ortrocm.session.lifecycle import Lifecycle
from ortrocm.settings import Keywords, session_settings
from ortrocm.verification.failure import GpuFailure

log = logging.getLogger(__name__)
T = TypeVar("T")
Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions = Sequence[dict[Any, Any]] | None

_STOCK_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}


def _native_view(name: str) -> property:
    """ONNX Runtime stores these, but each would keep the native session, and its memory, alive."""
    return property(lambda session: getattr(session._sess, name), lambda session, value: None)


class _Overridable(Generic[T]):
    """A property that gives way to an attribute: programs and subclasses set their own."""

    def __init__(self, read: Callable[[Any], T]) -> None:
        self._read, self.__doc__ = read, read.__doc__

    def __get__(self, session: Any, kind: type | None = None) -> T:
        return cast(T, self) if session is None else self._read(session)


class InferenceSession(Stock):  # type: ignore[misc]
    """onnxruntime.InferenceSession, on the right AMD GPU and within a memory limit.

    memory_limit: bytes, a size ("6GiB"), a share of the GPU ("50%", 0.5), "auto" or "none".
    device: an index, PCI address, UUID or Device, "auto" for the least loaded GPU, or "cpu".
        The default is the first discrete GPU.
    require_gpu: raise instead of warning when the session would run on the CPU.
    reserve: book `memory_limit` against other ortrocm sessions, in any process.
    reserve_timeout: the seconds to wait for room to book.
    allocator: "ortrocm", or "onnxruntime" to keep ONNX Runtime's own arena.
    unload_after: the seconds of idleness after which the model leaves the GPU until its next run.
    name: what errors, `ortrocm devices` and metrics call it. The default is its file's name.
    verify: whether each shape's first answers are compared with the CPU's. The default is to do so
        on MIGraphX alone.
    while_compiling: "wait", or "cpu" to answer from the CPU until MIGraphX has a run's program.
    pad: whether feeds are padded and split to fit a few MIGraphX programs, where that is proved to
        keep the answers. It is on by default.
    """

    __module__ = "ortrocm"  # so that unpickling the class imports ONNX Runtime first
    _lifecycle: Lifecycle
    __set_aside: Lifecycle | None = None  # its own, while the program has replaced `_sess`
    _input_meminfos = _native_view("input_meminfos")
    _output_meminfos = _native_view("output_meminfos")
    _input_epdevices = _native_view("input_epdevices")

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        memory_limit: int | float | str | None = None,
        device: int | str | Device | None = None,
        require_gpu: bool | None = None,
        reserve: bool | None = None,
        reserve_timeout: float | None = None,
        allocator: str | None = None,
        unload_after: float | str | None = None,
        name: str | None = None,
        verify: bool | None = None,
        while_compiling: str | None = None,
        pad: bool | None = None,
        **kwargs: Any,
    ) -> None:
        if unknown := sorted(kwargs.keys() - _STOCK_KEYWORDS):
            log.warning("InferenceSession knows no argument %s", ", ".join(unknown))
        self.__keywords = Keywords(
            memory_limit,
            device,
            require_gpu,
            reserve,
            reserve_timeout,
            allocator,
            unload_after,
            name,
            verify,
            while_compiling=while_compiling,
            pad=pad,
        )
        self.__may_fall_back = int(kwargs.get("enable_fallback", 1)) == 1
        self.__disabled_optimizers = set[str]()
        # Unpickling, as insightface does it, comes here again.
        self.__dict__.pop("_lifecycle", None)
        self.__set_aside = None
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)

    def run(self, output_names: Any, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        return self.__run(LoadedModel.run, output_names, input_feed, run_options)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> Any:
        return self.__run(
            LoadedModel.run_with_ort_values, output_names, input_dict_ort_values, run_options
        )

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        binding = iobinding._iobinding
        if not isinstance(binding, io_binding.Binding):
            return self.__run_with_native_binding(binding, run_options)
        if binding.lifecycle.owner is self._lifecycle.owner:
            return self._lifecycle.call(binding.run, run_options)
        # It is another session's, whose model must stay loaded meanwhile.
        return binding.lifecycle.call(
            lambda *lease: self.__run_with_native_binding(binding.native_on(*lease), run_options)
        )

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Any,
        feeds: Any,
        fetch_names: Any,
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        if steps := self._lifecycle.owner.steps:
            steps.check.note_unchecked("run_with_ortvaluevector")
        arguments = (feed_names, feeds, fetch_names, fetches, fetch_devices)
        shapes = dict(zip(feed_names, map(runs.shape_of, feeds), strict=False))
        self._lifecycle.call(
            _run_once, "run_with_ortvaluevector", (), arguments, run_options, shapes
        )

    def run_async(
        self,
        output_names: Any,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        self._lifecycle.check_usable()
        self._validate_input(list(input_feed.keys()))
        arguments = (
            output_names and list(output_names),
            run_async.as_stock_takes(input_feed),
            run_options,
        )
        # Stock runs them on its intra-op pool, of which the caller's thread counts as one.
        threads = max((self._sess_options.intra_op_num_threads or os.cpu_count() or 1) - 1, 1)
        job = (lambda: self.__run(LoadedModel.run, *arguments), callback, user_data)
        self._lifecycle.async_runs.start(job, threads)

    def end_profiling(self) -> Any:
        return self.__change_native("end_profiling")

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> Any:
        return self.__change_native("set_tuning_results", results, error_on_invalid)

    if hasattr(Stock, "set_ep_dynamic_options"):

        def set_ep_dynamic_options(self, options: dict[str, str]) -> None:
            self.__change_native("set_ep_dynamic_options", dict(options))

    def disable_fallback(self) -> None:
        self.__may_fall_back = False

    def enable_fallback(self) -> None:
        self.__may_fall_back = True

    def memory_usage(self) -> MemoryUsage:
        """The GPU memory that this session holds now, and the most that it has held."""
        if (account := self._lifecycle.account) and account.guarded:
            return account.usage()
        if self.plan.provider == CPU:
            return MemoryUsage(0, 0)
        raise ProviderError(f"Only the guard counts memory, and it is not active on {self.plan}")

    def warm(self, *shapes: Mapping[str, Sequence[int]]) -> None:
        """Returns once the programs for these input shapes are compiled and on the GPU.

        It runs the model on made-up inputs, once for each argument. A named dimension that one
        input is given holds for all, and other open ones are 1. Idling keeps the programs.
        """
        self._lifecycle.check_usable()
        for each in shapes:  # A mistake in the last should not cost the minutes of the others.
            warming.feed_for(each, self._inputs_meta)
        for each in shapes or [{}]:
            feed, owner = warming.feed_for(each, self._inputs_meta), self._lifecycle.owner
            self.__run(LoadedModel.run_and_keep, None, feed, None)
            if padder := owner.steps and owner.steps.padder:
                padder.note_compiled({name: value.shape for name, value in feed.items()})

    def compile_stats(self) -> CompileStats:
        """What this session has spent on MIGraphX's programs, and how many it has on the GPU."""
        return self._lifecycle.compile_stats()

    def trim(self) -> None:
        """Gives cached GPU memory back. The weights stay."""
        self._lifecycle.trim()

    def unload(self) -> None:
        """Waits for running calls, then gives all GPU memory back. The next run loads it again."""
        self._lifecycle.unload()

    @_Overridable
    def plan(self) -> Plan:
        """Where the session runs, under what limit, and what is known of its answers."""
        owner = self._lifecycle.owner
        if not owner.steps:
            return owner.plan
        return dataclasses.replace(owner.plan, _steps=(*owner.plan._steps, *owner.steps.notes()))

    @_Overridable
    def loaded(self) -> bool:
        """Whether the model is in memory now."""
        return self._lifecycle.owner.loaded

    def close(self) -> None:
        """Waits for running calls, then gives all memory back."""
        self.__restore_native()
        self._lifecycle.close()

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> "InferenceSession":
        """As in stock, the copy shares the model. Closing either leaves the other open."""
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self), _lifecycle=self._lifecycle.copy())
        twin.__set_aside = self.__set_aside and self.__set_aside.copy()
        return twin

    @property
    def _sess(self) -> Any:
        """The native session, for the program and for inherited methods that only read it."""
        if not native_session.is_for_the_program():
            return self._lifecycle.call(lambda model, exclusive: model.native)
        usable = self._lifecycle.is_usable()
        return self._lifecycle.call(native_session.hand_out) if usable else None

    @_sess.setter
    def _sess(self, native: Any) -> None:
        if "_lifecycle" not in vars(self):
            return
        self.__restore_native()
        own = self._lifecycle
        if native is None:  # programs free a session's memory by dropping this
            own.close()
        elif not native_session.is_own(native, own):
            self._lifecycle = native_session.lifecycle_around(native, own.owner)
            self.__set_aside, self.__dict__["_sess"] = own, native

    @_sess.deleter
    def _sess(self) -> None:
        self._sess = None

    def __restore_native(self) -> None:
        """Takes out whatever the program has put in `_sess`."""
        self._lifecycle, self.__set_aside = self.__set_aside or self._lifecycle, None
        self.__dict__["_sess"] = native_session.OWN

    @staticmethod
    def _from_initialized_c_session(native: Any) -> Any:
        """Model packages choose their own provider, and under patch() they come here."""
        return Stock._from_initialized_c_session(native)

    def _create_inference_session(
        self,
        providers: Providers,
        provider_options: ProviderOptions,
        disabled_optimizers: Iterable[str] | None = None,
    ) -> None:
        if disabled_optimizers is not None:
            self.__disabled_optimizers = set(disabled_optimizers)
        self._enable_fallback = False  # stock's prints and moves to the CPU; ours warns or raises
        request = self.__request(providers, provider_options)
        if "_lifecycle" in vars(self):
            self.__restore_native()
            self._lifecycle.replace(lambda replaced: create.create(request, replaced))
        else:
            self._lifecycle = Lifecycle(create.create(request))
        self.__require_gpu = session_settings(self.__keywords, {}).require_gpu
        self._stays_on_gpu = self.__require_gpu  # even if MIGraphX fails; a pool sets this anew
        self.__show_owner()

    def _reset_session(self, providers: Providers, provider_options: ProviderOptions) -> None:
        self._lifecycle.check_usable()
        names = normalised(providers, provider_options).keys() - private.get_all_providers()
        if unknown := sorted(names - {*create.plugins()} if names else ()):
            known = ", ".join(private.get_available_providers())
            raise RuntimeError(f"Unknown Provider Type: {unknown[0]}. This build has {known}.")
        self._create_inference_session(providers, provider_options)

    def __request(self, providers: Providers, provider_options: ProviderOptions) -> create.Request:
        return create.Request(
            self._model_path or self._model_bytes,
            self._sess_options_initial,
            normalised(providers, provider_options),
            self.__keywords,
            self.__disabled_optimizers,
            self._read_config_from_model,
            self.__may_fall_back,
        )

    def __show_owner(self) -> None:
        owner = self._lifecycle.owner
        self.__dict__.update(owner.attributes, _sess=native_session.OWN)

    def __run(self, method: Any, output_names: Any, feed: Any, run_options: Any) -> Any:
        # The run may be repeated. Most callers pass None or a list, and are spared the slow test.
        if output_names is not None and type(output_names) is not list:
            output_names = [*output_names] if isinstance(output_names, Iterator) else output_names
        lifecycle = self._lifecycle
        owner = lifecycle.owner
        try:
            if steps := owner.steps:
                return steps.run(owner, lifecycle.call, method, output_names, feed, run_options)
            return lifecycle.call(runs.run_feed, method, output_names, feed, run_options)
        except GpuFailure as failure:
            self.__move_to_cpu(owner, failure)
            if failure.answer is not None:
                return failure.answer
        except private.EPFail as error:
            # A failed compile stays an error, although the plugin makes an EPFail of it.
            if (
                not self.__may_fall_back
                or owner.plan.provider == CPU
                or MIGRAPHX_FAILED in str(error)
            ):
                raise
            self.__fall_back(owner, error)
        return lifecycle.call(runs.run_feed, method, output_names, feed, run_options)

    def __run_with_native_binding(self, native: Any, run_options: Any) -> None:
        self._lifecycle.call(_run_once, "run_with_iobinding", (native,), (), run_options, {})

    def __fall_back(self, failed: Owner, error: Exception) -> None:
        reason = f"{failed.plan.provider} failed in a run. Make a new session to retry it. {error}"
        names = create.fallback_providers(self._providers)

        def on_fallback_providers(replaced: Owner | None) -> Owner:
            cpu_fallback.announce(names[0], reason, self.__require_gpu)
            return create.create_unmanaged(
                self.__request(None, None), {n: {} for n in names}, reason
            )

        self._lifecycle.replace(on_fallback_providers, only=failed)  # another thread may be first
        self.__show_owner()

    def __move_to_cpu(self, failed: Owner, failure: GpuFailure) -> None:
        forbidden = "require_gpu is set" if self._stays_on_gpu else None
        forbidden = forbidden or cpu_fallback.obstacle(self.__may_fall_back, self._sess_options)
        has_moved = cpu_fallback.move(self._lifecycle, failed, failure, forbidden)
        self.__show_owner()
        if has_moved:  # A warning's handler may want any lock, so it comes when none is held.
            cpu_fallback.announce(CPU, str(failure), require_gpu=False)

    def __change_native(self, method: str, *arguments: Any) -> Any:
        result = getattr(self._sess, method)(*arguments)
        self._lifecycle.owner.record_for_replay(method, *arguments)
        return result


def _run_once(
    model: LoadedModel,
    exclusive: bool,
    method: str,
    before: tuple[Any, ...],
    after: tuple[Any, ...],
    run_options: Any,
    shapes: dict[str, runs.Shape],
) -> None:
    """A run into buffers that ortrocm cannot see, and that may also be its inputs."""

    def function(options: Any) -> None:
        getattr(model.native, method)(*before, options, *after)

    try:
        runs.run(model, exclusive, function, (), run_options, 1, shapes)
    except Exception as error:
        forbid_repeating(error)
        raise


io_binding.take_over_bindings(InferenceSession)
