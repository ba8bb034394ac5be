"""The names that ortrocm takes from below ONNX Runtime's public interface.

A *native* object is one of its C++ module. A *stock* one is the Python wrapper around that.
ortrocm's InferenceSession and IOBinding also override private members of their base classes.
"""

import functools
import operator
import os
from collections.abc import Collection
from typing import Any

from onnxruntime.capi import _pybind_state
from onnxruntime.capi import onnxruntime_inference_collection as _collection

from ortrocm.ort import metadata, variables

NativeSession: Any = _pybind_state.InferenceSession
NativeBinding: Any = _pybind_state.SessionIOBinding
NativeDevice: Any = _pybind_state.OrtDevice
NativeValue: Any = _pybind_state.OrtValue
NativeValues: Any = _pybind_state.OrtValueVector

Fail: type[Exception] = _pybind_state.Fail
EPFail: type[Exception] = _pybind_state.EPFail
RuntimeException: type[Exception] = _pybind_state.RuntimeException
NoKernel: type[Exception] = _pybind_state.NotImplemented
ModelLoadCanceled: Any = getattr(_pybind_state, "ModelLoadCanceled", ())  # from 1.22

# patch() replaces the public names of these. Those for plugins are there from 1.22.
Stock: Any = _collection.InferenceSession
get_all_providers: Any = _pybind_state.get_all_providers
get_available_providers: Any = _pybind_state.get_available_providers
get_device: Any = _pybind_state.get_device
get_ep_devices: Any = getattr(_pybind_state, "get_ep_devices", list)
register_plugin: Any = getattr(_pybind_state, "register_execution_provider_library", None)
unregister_plugin: Any = getattr(_pybind_state, "unregister_execution_provider_library", None)

normalise_providers: Any = _collection.check_and_normalize_provider_args
native_session = operator.attrgetter("_sess")
native_device = operator.methodcaller("_get_c_device")
# The attributes of a stock session that keep its native one alive.
NATIVE_VIEWS = ("_sess", "_input_meminfos", "_output_meminfos", "_input_epdevices")


def native_value(value: Any) -> Any:
    """Of a stock OrtValue. Anything else is returned as it is."""
    return getattr(value, "_ortvalue", value)


def parse(options: Any, model: str | bytes) -> Any:
    """A native session that has yet to be initialised, with these options whatever the model's."""
    make = functools.partial(NativeSession, options, model, isinstance(model, str), False)
    if variables.CONFIG_FROM_MODEL in os.environ:
        return variables.call_with(variables.current(), make)
    return make()


def wrap(native: Any, options: Any) -> Any:
    """A stock session around an initialised native one, which shows these options."""
    stock = _blank_stock()
    if hasattr(stock, "_bind_session"):  # a newer release may set attributes that are not below
        stock._bind_session(native)
    vars(stock).update(dict.fromkeys(NATIVE_VIEWS), **metadata.copies(native))
    vars(stock).update(
        _sess=native,
        _sess_options=options,
        _providers=native.get_providers(),
        _provider_options=native.get_provider_options(),
        _profiling_start_time_ns=native.get_profiling_start_time_ns,
        _fallback_providers=["CPUExecutionProvider"],
    )
    return stock


def create_stock(
    model: str | bytes,
    options: Any,
    providers: dict[str, dict[str, str]],
    disabled_optimizers: Collection[str],
    read_config_from_model: bool,
) -> Any:
    """As stock's constructor does."""
    stock, is_path = _blank_stock(), isinstance(model, str)
    vars(stock).update(
        _model_path=model if is_path else None,
        _model_bytes=None if is_path else model,
        _sess_options=options,
        _read_config_from_model=read_config_from_model,
    )
    names, values = list(providers) or None, list(providers.values()) or None
    stock._create_inference_session(names, values, disabled_optimizers)
    vars(stock).update(metadata.copies(stock._sess))
    return stock


def _blank_stock() -> Any:
    stock = object.__new__(Stock)
    _collection.Session.__init__(stock)
    stock.disable_fallback()  # stock's prints and moves to the CPU; ours warns or raises
    return stock
