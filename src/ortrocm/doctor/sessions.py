"""The sessions that the doctor tries, each in a process of its own.

Each yields what it has found out so far, which then survives a crash.
"""

import contextlib
import ctypes
import dataclasses
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ortrocm.doctor import child
from ortrocm.errors import CpuFallbackWarning, ProviderError
from ortrocm.hardware import libraries
from ortrocm.loading import registry
from ortrocm.model import tiny_models
from ortrocm.providers.options import CPU
from ortrocm.session import session_class

Facts = Iterator[dict[str, Any]]

_REPORT_SECONDS = 0.5


def run_small_models() -> Facts:
    """Relu runs one of the wheel's own kernels, and MatMul one of ROCm's."""
    import numpy
    import onnxruntime

    session_type = session_class(required=True)
    _bypass_cache()
    yield {"onnxruntime": onnxruntime.__version__}
    unchecked = {"require_gpu": True, "verify": False}  # A check would give the CPU's answer.
    with session_type(tiny_models.relu(), **unchecked) as session:
        device = session.plan.device
        yield {"provider": session.plan.provider, "device": device and dataclasses.asdict(device)}
        session.run(None, {"x": numpy.ones(2, numpy.float32)})
    projection = numpy.array([[3, -6], [1, -2]], numpy.float32)  # its own square
    with session_type(tiny_models.square(), **unchecked) as session:
        yield {}
        (answer,) = session.run(None, {"x": projection})
    if not numpy.allclose(answer, projection):
        raise ProviderError(f"The GPU computed {answer.tolist()}, not {projection.tolist()}.")


def run_model(model: str, length: int) -> Facts:
    """MIGraphX compiles a model with open axes only when it runs."""
    import onnxruntime

    _report_compiles(lambda: "the model")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 0
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    onnxruntime.set_default_logger_severity(1)  # where the ROCm provider names what it lacks
    # With require_gpu, a model whose nodes all stay on the CPU would leave no session to look at.
    with warnings.catch_warnings(record=True) as caught, _providers_own_error():
        warnings.simplefilter("always", CpuFallbackWarning)
        session = session_class(required=True)(
            model, options, require_gpu=False, verify=False, enable_fallback=0
        )
    if session.plan.provider == CPU:
        raise ProviderError("\n".join(str(warning.message) for warning in caught))
    pieces: Any = getattr(session, "get_provider_graph_assignment_info", list)()  # from 1.24
    yield {
        "graph": session.get_modelmeta().graph_name,
        "provider": session.plan.provider,
        "on_cpu": [
            n.op_type for piece in pieces if piece.ep_name == CPU for n in piece.get_nodes()
        ],
        "operators": _migraphx_operators(),
    }
    feed = _feed(session, length)
    yield {"shapes": {name: value.shape for name, value in feed.items()}}
    with _providers_own_error():
        session.run(None, feed)


def verify_model(model: str, shapes: dict[str, list[int]]) -> Facts:
    """Compares the GPU's answers with the CPU's, and searches for the first node at fault."""
    from ortrocm.session.verifier import Verifier

    subject = "the model"

    def on_step(step: str, done: int, most: int) -> None:
        nonlocal subject
        if done:
            _bypass_cache()  # The parts would only fill the disk.
            subject = (
                f"a part of the model, to find the node at fault ({done} of at most {most - 1})"
            )
        child.say_busy(step)

    _report_compiles(lambda: subject)
    result = Verifier(model, None, None, None, {}, on_step).verify(None, shapes)
    node = result.node and str(result.node)
    yield {"verdict": result.verdict, "reason": result.reason, "node": node}


def find_length(model: str, lengths: Sequence[int]) -> Facts:
    """The first with which the model runs on the CPU."""
    import onnxruntime

    session = onnxruntime.InferenceSession(model, providers=[CPU])
    yield {"loaded": True}
    for length in lengths:
        with contextlib.suppress(Exception):
            session.run(None, _feed(session, length))
            yield {"length": length}
            return


def log_refusals(model: str) -> Facts:
    """The provider lists the nodes that it refuses only as it dumps a model (GetCapability)."""
    import onnxruntime

    _bypass_cache()
    session_type = session_class(required=True)
    session_type(tiny_models.relu(), require_gpu=True).close()  # the loader's path can be relative
    os.environ["ORT_MIGRAPHX_DUMP_MODEL_OPS"] = "1"
    os.chdir("/proc")  # where the dump cannot be written
    onnxruntime.set_default_logger_severity(0)
    session_type(model, require_gpu=False)
    yield {}


@contextlib.contextmanager
def _providers_own_error() -> Iterator[None]:
    """The session would blame its turned-off fallback, which is the doctor's doing."""
    try:
        yield
    except ProviderError as error:
        raise error.__cause__ or error from None


def _report_compiles(subject: Callable[[], str]) -> None:
    """It goes by the sessions' own account, since a compile need not use this process's CPU."""

    def watch() -> None:
        compiling = False
        while True:
            time.sleep(_REPORT_SECONDS)
            was_compiling = compiling
            if compiling := any(entry.compiling for entry in registry.open_sessions().values()):
                child.say_busy(f"MIGraphX is compiling {subject()}")
            elif was_compiling:
                child.say_busy(f"Running {subject()}")

    threading.Thread(target=watch, daemon=True).start()


def _bypass_cache() -> None:
    """A program from the cache, or the CPU's answer, would not show that MIGraphX can compile."""
    os.environ["ORTROCM_WHILE_COMPILING"] = "wait"
    os.environ["ORT_MIGRAPHX_DISABLE_COMPILED_MODEL_CACHING"] = "1"


def _feed(session: Any, length: int) -> dict[str, Any]:
    from ortrocm.model.feeds import make_feed

    return make_feed({}, session.get_inputs(), length)


def _migraphx_operators() -> list[str]:
    """Empty unless MIGraphX is loaded, and recent enough to list them."""
    names = []
    for library in map(ctypes.CDLL, libraries.loaded("libmigraphx_c")[:1]):
        if hasattr(library, "migraphx_get_onnx_operators_size"):
            count, name = ctypes.c_size_t(), ctypes.c_char_p()
            library.migraphx_get_onnx_operators_size(ctypes.byref(count))
            for index in map(ctypes.c_size_t, range(count.value)):
                library.migraphx_get_onnx_operator_name_at_index(ctypes.byref(name), index)
                names.append((name.value or b"").decode())
    return names
