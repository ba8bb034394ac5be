"""What `ortrocm run` says about the program's sessions.

It speaks for the command line, so it writes to stderr whatever the program does with `logging`.
"""

import atexit
import contextlib
import functools
import os
import threading
from typing import Any

from ortrocm.patching import startup
from ortrocm.providers.choice import HOST_PROVIDERS, MANAGED
from ortrocm.providers.options import CPU

# A program may make its CPU sessions first, and a server never exits.
_SECONDS_TO_ASK = 10
# Set by the first process to make a session, so that its workers do not repeat the line.
_SPOKEN_FOR = "_ORTROCM_REPORTED"


def report_sessions(session_class: Any) -> None:
    create = session_class._create_inference_session
    reminder = _CpuReminder()

    @functools.wraps(create)
    def create_and_report(session: Any, providers: Any, *arguments: Any) -> None:
        for_cpu = _asks_for_cpu(providers)
        if not for_cpu:
            reminder.cancel()
        create(session, providers, *arguments)
        if for_cpu:
            reminder.start()
        if startup.is_on(startup.VERBOSE):
            model = repr(session._model_path) if session._model_path else "a model from bytes"
            _say(f"{model}: {session.plan}")

    session_class._create_inference_session = create_and_report


def _asks_for_cpu(providers: Any) -> bool:
    """The first provider takes every node that it can, and the CPU can take them all."""
    entries = providers if isinstance(providers, list | tuple) else [providers]
    names = [entry[0] if isinstance(entry, tuple) and entry else entry for entry in entries]
    return bool(names) and (names[0] == CPU or all(name in HOST_PROVIDERS for name in names))


def _advice() -> str:
    import onnxruntime

    if MANAGED.keys().isdisjoint(onnxruntime.get_available_providers()):
        return "This ONNX Runtime has no AMD provider; `ortrocm doctor` says what to install."
    if startup.as_cuda():
        return "It was shown CUDA, so look for a GPU option of its own."
    return "If it looks only for CUDA, add --as-cuda to `ortrocm run`."


class _CpuReminder:
    def __init__(self) -> None:
        self._due_in: list[int] = []  # this process's id, until the line is said or cancelled

    def start(self) -> None:
        if _SPOKEN_FOR in os.environ:
            return
        os.environ[_SPOKEN_FOR] = "1"
        self._due_in.append(os.getpid())
        atexit.register(self._remind)
        timer = threading.Timer(_SECONDS_TO_ASK, self._remind)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # the process may have no more threads
            timer.start()

    def cancel(self) -> None:
        os.environ.setdefault(_SPOKEN_FOR, "1")
        self._due_in.clear()

    def _remind(self) -> None:
        with contextlib.suppress(ValueError):  # said, cancelled, or due in the parent of a fork
            self._due_in.remove(os.getpid())
            _say(f"This process has not asked for a GPU provider, and runs on the CPU. {_advice()}")


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a program may run with no stderr
        os.write(2, f"ortrocm: {text}\n".encode(errors="backslashreplace"))
