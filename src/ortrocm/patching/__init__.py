"""Puts ortrocm's session in the place of ONNX Runtime's."""

import gc
import sys
import types
from typing import Any

from ortrocm.errors import warn
from ortrocm.patching import plugin_listing, reports, startup
from ortrocm.providers.choice import MANAGED
from ortrocm.providers.options import CPU, CUDA
from ortrocm.session import session_class

# ortrocm asks these for the truth, and the native session there has the same name.
_LEFT_ALONE = (
    "ortrocm.",
    "onnxruntime.capi._pybind_state",
    "onnxruntime.capi.onnxruntime_pybind11",
)


def patch() -> None:
    """Makes `onnxruntime.InferenceSession` ortrocm's, here and in Pythons started later."""
    ours = session_class(required=True)
    import onnxruntime

    from ortrocm.ort import private

    stock = ours.__bases__[0]
    replacements: dict[int, Any] = {}
    if onnxruntime.InferenceSession is not ours:
        _adopt_subclasses(stock, ours)
        _redirect(stock, ours)
        replacements[id(stock)] = ours
        if startup.is_on(startup.LAUNCHED):
            reports.report_sessions(ours)
    built_in = private.get_available_providers()
    if startup.as_cuda() and CUDA not in built_in and set(MANAGED) & set(built_in):
        listed = [*(name for name in built_in if name != CPU), CUDA, CPU]
        replacements[id(private.get_available_providers)] = lambda: list(listed)
        replacements[id(private.get_device)] = lambda: "GPU"
    replacements.update(plugin_listing.replacements(as_cuda=startup.as_cuda()))
    _rebind(replacements)
    startup.patch_children()


def _rebind(replacements: dict[int, Any]) -> None:
    """`from onnxruntime import ...` has left copies of the names in other modules."""
    for name, module in sys.modules.copy().items():
        if issubclass(type(module), types.ModuleType) and not name.startswith(_LEFT_ALONE):
            # vars() would make a lazy module load.
            namespace = object.__getattribute__(module, "__dict__")
            for key, value in namespace.copy().items():
                if id(value) in replacements:
                    namespace[key] = replacements[id(value)]


def _redirect(stock: Any, ours: type) -> None:
    """For references that no module holds, such as a default argument or a registry's entry."""

    def new(kind: type, *arguments: Any, **keywords: Any) -> Any:
        # With no arguments it is being copied, and no __init__ will follow.
        return object.__new__(ours if kind is stock and (arguments or keywords) else kind)

    stock.__new__ = staticmethod(new)


def _adopt_subclasses(stock: type, ours: type) -> None:
    """A class that has live sessions stays as it is: they lack what ours sets up."""
    existing = {type(thing) for thing in gc.get_objects() if issubclass(type(thing), stock)}
    in_use = [kind for kind in existing if not issubclass(kind, ours)]
    subclass: type
    for subclass in stock.__subclasses__():
        if not issubclass(subclass, ours) and not any(issubclass(k, subclass) for k in in_use):
            subclass.__bases__ = tuple(ours if b is stock else b for b in subclass.__bases__)
    if in_use:
        names = ", ".join(sorted(kind.__qualname__ for kind in in_use))
        warn(
            f"Sessions made before ortrocm.patch() stay ONNX Runtime's own, with no limit, and so "
            f"do their subclasses: {names}. Call it before the first session."
        )
