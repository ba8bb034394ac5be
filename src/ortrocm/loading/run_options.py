"""Makes a caller's wish to shrink an arena mean this session's GPU."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import onnxruntime

from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.ort.run_entries import SHRINK

_ATTRIBUTES = ("logid", "log_severity_level", "only_execute_path_to_fetches", "terminate")


@contextlib.contextmanager
def shrinking_our_gpu(model: LoadedModel, options: Any, entries: dict[str, str]) -> Iterator[Any]:
    """ONNX Runtime would refuse another GPU's number, and any on the CPU or with our allocator."""
    asked = entries.get(SHRINK, "").split(";")
    arenas = [arena for arena in asked if not arena.startswith("gpu")]
    if arenas != asked and model.account and not model.pooled:
        arenas.append(f"gpu:{model.account.device.index}")
    if sorted(arenas) == sorted(asked):
        yield options
        return
    try:
        if model.stock.get_overridable_initializers():
            # The options may hold LoRA adapters, which a copy would silently lose.
            options.add_run_config_entry(SHRINK, ";".join(arenas))
            yield options
        else:
            with _copy_of(options, {**entries, SHRINK: ";".join(arenas)}) as copy:
                yield copy
    finally:
        if model.account:
            model.account.trim()


@contextlib.contextmanager
def _copy_of(original: Any, entries: dict[str, str]) -> Iterator[Any]:
    options, done = onnxruntime.RunOptions(), threading.Event()
    for name in _ATTRIBUTES:
        setattr(options, name, getattr(original, name))
    for key, value in entries.items():
        options.add_run_config_entry(key, value)

    def follow_terminate() -> None:
        while not done.wait(0.01):
            options.terminate = original.terminate

    try:
        with contextlib.suppress(RuntimeError):  # from Python 3.12 none can start at exit
            threading.Thread(target=follow_terminate, name="ortrocm-terminate", daemon=True).start()
        yield options
    finally:
        done.set()
