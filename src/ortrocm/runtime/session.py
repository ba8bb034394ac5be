"""The drop-in InferenceSession."""

import ctypes
import logging
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import onnxruntime
from onnxruntime.capi._pybind_state import EPFail

from ortrocm.errors import ProviderError
from ortrocm.hardware import hip
from ortrocm.hardware.device import Device
from ortrocm.planning.plan import MemoryUsage, Plan
from ortrocm.runtime import binding, metadata, opening
from ortrocm.runtime.arena import input_size
from ortrocm.runtime.async_runs import AsyncRuns
from ortrocm.runtime.gate import ANY_RUN, Gate, failing_first, plain_call
from ortrocm.runtime.gpu_session import GpuSession
from ortrocm.runtime.options import CPU, Options
from ortrocm.runtime.unusable import Unusable
from ortrocm.settings import Keywords

log = logging.getLogger(__name__)
T = TypeVar("T")
Providers = Sequence[str | tuple[str, dict[Any, Any]]] | None
ProviderOptions = Sequence[dict[Any, Any]] | None

_STOCK_KEYWORDS = {"disabled_optimizers", "enable_fallback", "read_config_from_model"}
# The attributes, besides _sess, through which ONNX Runtime keeps the native session alive.
_NATIVE_VIEWS = ("_input_meminfos", "_output_meminfos", "_input_epdevices")

_sessions: "weakref.WeakValueDictionary[int, InferenceSession]" = weakref.WeakValueDictionary()


class InferenceSession(onnxruntime.InferenceSession):  # type: ignore[misc]
    """onnxruntime.InferenceSession, on the right AMD GPU and within a memory limit.

    memory_limit: bytes, a size ("6GiB"), a share of the GPU ("50%", 0.5), "auto" or "none".
    device: an index, PCI address, UUID or Device, or "auto" for the least loaded GPU.
        The default is the first discrete GPU.
    require_gpu: raise instead of warning when the session would run on the CPU.
    reserve: book `memory_limit` against other ortrocm sessions, in any process.
    reserve_timeout: the seconds to wait for room to book.
    """

    __module__ = "ortrocm"  # so that unpickling the class imports ONNX Runtime first
    plan: Plan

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
        **kwargs: Any,
    ) -> None:
        if unknown := sorted(kwargs.keys() - _STOCK_KEYWORDS):
            log.warning("InferenceSession knows no argument %s", ", ".join(unknown))
        self.__keywords = Keywords(memory_limit, device, require_gpu, reserve, reserve_timeout)
        self.__may_fall_back = int(kwargs.get("enable_fallback", 1)) == 1
        self.__disabled_optimizers = kwargs.get("disabled_optimizers")
        self.__gate, self.__async_runs = Gate(), AsyncRuns()
        self.__inherited_run = super(InferenceSession, type(self)).run  # too slow for every run
        self.__gpu: GpuSession | None = None
        self.__bindings: weakref.WeakSet[Any] = weakref.WeakSet()
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        _sessions[id(self)] = self

    def run(self, output_names: Any, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        call, plan = self.__inherited_run, self.plan
        arguments = (self, output_names, input_feed, run_options)
        try:
            outputs = self.__gate.take_lane(call, arguments, input_feed)
        except Exception as error:
            call = failing_first(call, error)
        else:
            return self.__run(call, arguments, input_feed) if outputs is NotImplemented else outputs
        return self.__run(call, arguments, input_feed, failed_on=plan)

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> Any:
        arguments = (output_names, input_dict_ort_values, run_options)
        return self.__run(super().run_with_ort_values, arguments, input_dict_ort_values)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> None:
        if not isinstance(iobinding, binding.IOBinding):
            self.__adopt(iobinding)
        size = binding.bound_input_size(iobinding)
        self.__run_once(super().run_with_iobinding, (iobinding, run_options), size)

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Any,
        feeds: Any,
        fetch_names: Any,
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        arguments = (run_options, feed_names, feeds, fetch_names, fetches, fetch_devices)
        self.__run_once(super().run_with_ortvaluevector, arguments, 0)

    def run_async(
        self,
        output_names: Any,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        self.__check_usable()
        self._validate_input(list(input_feed))
        arguments = (self, output_names, dict(input_feed), run_options)
        self.__async_runs.start(lambda: InferenceSession.run(*arguments), callback, user_data)

    def io_binding(self) -> Any:
        self.__check_usable()
        bound = binding.IOBinding(self, self.__bind)
        self.__adopt(bound)
        return bound

    def disable_fallback(self) -> None:
        self.__may_fall_back = False

    def enable_fallback(self) -> None:
        self.__may_fall_back = True

    def memory_usage(self) -> MemoryUsage:
        """The GPU memory that this session holds now, and the most that it has held."""
        if self.__gpu and (account := self.__gpu.setup.account):
            return MemoryUsage(account.held, account.peak)
        if self.plan.provider == CPU:
            return MemoryUsage(0, 0)
        raise ProviderError(f"Only the guard counts memory, and it is not active on {self.plan}")

    def trim(self) -> None:
        """Gives cached GPU memory back. The weights stay."""
        with self.__gate.alone():
            self.__check_usable()
            if self.__gpu:
                self.__gpu.trim()

    def close(self) -> None:
        """Waits for running calls, then gives all memory back."""
        self.__async_runs.wait()
        with self.__gate.alone():
            self.__retire(Unusable("This session is closed. Make a new one."))
            if self.__gpu:
                self.__gpu.close()

    def __enter__(self: T) -> T:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @staticmethod
    def _from_initialized_c_session(native: Any) -> Any:
        """Model packages choose their own provider, and under patch() they come here."""
        return InferenceSession.__bases__[0]._from_initialized_c_session(native)

    def _create_inference_session(
        self, providers: Providers, provider_options: ProviderOptions, *_: Any
    ) -> None:
        # ONNX Runtime's own fallback prints and moves to the CPU; ours warns or raises.
        self._enable_fallback = False
        request = opening.normalised(providers, provider_options)
        self.__release_gpu()
        opened = opening.open_native(
            self, request, self.__keywords, self.__gate, self.__may_fall_back
        )
        self.plan, self.__gpu, self.__require_gpu = opened.plan, opened.gpu, opened.require_gpu
        self.__request = request if opening.accelerator(self) else {CPU: {}}

    def _make_native(self, providers: dict[str, Options], session_options: Any = None) -> None:
        self._sess_options = session_options or self._sess_options_initial
        names, options = list(providers) or None, list(providers.values()) or None
        super()._create_inference_session(names, options, self.__disabled_optimizers)
        if opening.accelerator(self):
            metadata.detach(self)

    def _reset_session(self, providers: Providers, provider_options: ProviderOptions) -> None:
        with self.__gate.alone():
            self.__check_usable()
            previous = list(self.__request.items())
            try:
                super()._reset_session(providers, provider_options)
            except Exception:
                try:
                    super()._reset_session(previous, None)  # a refused request changes nothing
                except Exception as error:
                    reason = f"set_providers could not restore this session: {error}"
                    self._inputs_meta = self._outputs_meta = list[Any]()
                    self.__retire(Unusable(f"{reason}\nMake a new one."))
                raise

    def _has_bindings(self) -> bool:
        return bool(self.__bindings)

    def __run(
        self,
        call: Callable[..., T],
        args: tuple[Any, ...],
        feed: Any,
        failed_on: Plan | None = None,
    ) -> T:
        with self.__gate:
            gpu, plan = self.__gpu, failed_on or self.plan
            try:
                if gpu is None:
                    self.__gate.lane.open(plain_call, *ANY_RUN)
                    return call(*args)
                if failed_on:
                    return gpu.attempt(call, args)
                outputs = gpu.run(call, args, input_size(feed.values()), True)
                gpu.open_lane()
                return outputs
            except EPFail as error:
                if not self.__may_fall_back or plan.provider == CPU:
                    raise
                self.__fall_back(plan, error)
                return call(*args)

    def __run_once(self, call: Callable[..., None], args: tuple[Any, ...], size: int) -> None:
        """For runs that write into the caller's buffers, which may also be their inputs."""
        with self.__gate:
            self.__gpu.run(call, args, size, False) if self.__gpu else call(*args)

    def __adopt(self, bound: Any) -> None:
        # In AMD's builds a binding has only a raw pointer to the native session, which may go.
        vars(bound).setdefault("_session", self._sess)
        self.__bindings.add(bound)

    def __bind(self, call: Callable[..., None], *args: Any) -> None:
        with self.__gate:
            self.__gpu.attempt(call, args) if self.__gpu else call(*args)

    def __fall_back(self, failed: Plan, error: Exception) -> None:
        with self.__gate.alone():
            if self.plan is not failed:  # another thread has moved the session already
                return
            reason = f"{failed.provider} failed in a run. Make a new session to retry it. {error}"
            names = [CPU] if self.__gpu else self._fallback_providers
            opening.announce_fallback(
                names[0] if names != [CPU] else None, reason, self.__require_gpu
            )
            self.__request = {name: {} for name in names}
            self._make_native(self.__request)
            self.__release_gpu()
            self.plan = opening.unmanaged_plan(self, reason)

    def __release_gpu(self) -> None:
        gpu, self.__gpu = self.__gpu, None
        if gpu:
            gpu.close()

    def __check_usable(self) -> None:
        if isinstance(self._sess, Unusable):
            self._sess.refuse()

    def __retire(self, unusable: Unusable) -> None:
        for bound in self.__bindings:
            bound._iobinding = bound._session = unusable
        for name in vars(self).keys() & _NATIVE_VIEWS:
            setattr(self, name, [])
        metadata.detach(self)
        self._sess: Any = unusable

    @staticmethod
    def _after_fork() -> None:
        for session in _sessions.values():
            # The threads that were inside do not exist here.
            session.__gate, session.__async_runs = Gate(), AsyncRuns()
            if session.__gpu and not isinstance(session._sess, Unusable):
                # Destroying it would call HIP and wait for threads that do not exist either.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._sess))
                reason = f"Cannot use this session: {hip.FORKED}. {hip.FORK_ADVICE}"
                session.__retire(Unusable(reason, ProviderError))
                session.__gpu = None


os.register_at_fork(after_in_child=InferenceSession._after_fork)
