"""Serves programs that reach for `session._sess`, ONNX Runtime's private native session."""

import functools
import sys
import weakref
from typing import Any

from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.loading.owner import Owner
from ortrocm.ort import private
from ortrocm.ort.private import Stock
from ortrocm.session.lifecycle import Lifecycle

# It stands for the native session in vars(session), where mock.patch.object finds what to put back.
OWN = "the session's own"


def is_for_the_program() -> bool:
    """Whether the function that calls this was itself called by the program."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    return not module.startswith(("ortrocm.", "onnxruntime.capi."))


def hand_out(model: LoadedModel, exclusive: bool) -> Any:
    """The model then stays loaded for as long as the program holds the result."""
    _make_bindings_hold_their_session()
    model.handed_out = True
    return model.native


def is_own(native: Any, lifecycle: Lifecycle) -> bool:
    if native is OWN:
        return True
    return lifecycle.is_usable() and lifecycle.call(lambda model, _: model.native is native)


def lifecycle_around(replacement: Any, owner: Owner) -> Lifecycle:
    """Sends all calls to what the program has put in `_sess`, such as a mock or a wrapper."""
    stock = object.__new__(Stock)
    vars(stock).update(owner.attributes, _sess=replacement)
    return Lifecycle(Owner(LoadedModel(stock), owner.plan))


@functools.cache
def _make_bindings_hold_their_session() -> None:
    """In AMD's wheels a native binding has only a raw pointer to its native session."""
    stock_init = private.NativeBinding.__init__

    def init(self: Any, native: Any) -> None:
        stock_init(self, native)
        if is_for_the_program():
            weakref.finalize(self, id, native)

    private.NativeBinding.__init__ = init
