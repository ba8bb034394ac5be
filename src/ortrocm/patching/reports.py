"""What `ortrocm run` says about the program's sessions.

It speaks for the command line, so it writes to stderr whatever the program does with `logging`.
"""

import atexit
import contextlib
import fcntl
import functools
import os
import threading
from typing import Any

from ortrocm import settings
from ortrocm.patching import startup
from ortrocm.providers.choice import HOST_PROVIDERS, MANAGED
from ortrocm.providers.options import CPU, CUDA

# A program may make its CPU sessions first, and a server never exits.
_SECONDS_TO_ASK = 10


def report_sessions(session_class: Any) -> None:
    create = session_class._create_inference_session
    reminder, overrides = _CpuReminder(), _Overrides()

    @functools.wraps(create)
    def create_and_report(session: Any, providers: Any, *arguments: Any, **keywords: Any) -> None:
        names = _names(providers)
        for_cpu = _asks_for_cpu(names)
        if not for_cpu:
            reminder.cancel()
        create(session, providers, *arguments, **keywords)
        model = repr(session._model_path) if session._model_path else "a model from bytes"
        if for_cpu and not settings.cpu_setting(None):
            reminder.start()
        elif startup.as_cuda() and session.plan.device:
            overrides.note(names, model)
        if startup.is_on(startup.VERBOSE):
            _say(f"{model}: {session.plan}")

    session_class._create_inference_session = create_and_report


def _names(providers: Any) -> list[str]:
    entries = providers if isinstance(providers, list | tuple) else [providers]
    return [str(entry[0] if isinstance(entry, tuple) and entry else entry) for entry in entries]


def _asks_for_cpu(names: list[str]) -> bool:
    """The first provider takes every node that it can, and the CPU can take them all."""
    return bool(names) and (names[0] == CPU or all(name in HOST_PROVIDERS for name in names))


def _advice() -> str:
    import onnxruntime

    if MANAGED.keys().isdisjoint(onnxruntime.get_available_providers()):
        return "This ONNX Runtime has no AMD provider; `ortrocm doctor` says what to install."
    if startup.as_cuda():
        return "It was shown CUDA, so look for a GPU option of its own."
    return (
        "If it looks only for CUDA, add --as-cuda to `ortrocm run`. That overrides a choice too: "
        "models that the program keeps off AMD's provider on purpose then go to the GPU as well."
    )


class _Overrides:
    """Names the models that reach the GPU only through --as-cuda, in a program that knows AMD's.

    Such a program may take AMD's provider out of its list for the models that fail there, and so
    be left with CUDA. One that never names AMD's provider has made no such choice.
    """

    def __init__(self) -> None:
        self._knows_amd = False
        self._said: dict[str, bool] = {}  # for each model that asked for CUDA alone

    def note(self, names: list[str], model: str) -> None:
        if any(name in MANAGED for name in names):
            self._knows_amd = True
        elif CUDA in names:
            self._said.setdefault(model, False)
        for unsaid in [m for m, said in self._said.copy().items() if self._knows_amd and not said]:
            self._said[unsaid] = True
            _say(
                f"--as-cuda has put {unsaid} on the GPU, though the program names AMD's provider "
                "only for other models. If it keeps this one off on purpose, leave --as-cuda out."
            )


class _CpuReminder:
    def __init__(self) -> None:
        self._due_in: list[int] = []  # this process's id, until the line is said or cancelled
        self._has_had_a_session = self._speaks = False

    def start(self) -> None:
        if not self._is_first_session():
            return
        self._due_in.append(os.getpid())
        atexit.register(self._remind)
        timer = threading.Timer(_SECONDS_TO_ASK, self._remind)
        timer.daemon = True
        with contextlib.suppress(RuntimeError):  # the process may have no more threads
            timer.start()

    def cancel(self) -> None:
        self._is_first_session()
        self._due_in.clear()

    def _is_first_session(self) -> bool:
        if self._has_had_a_session:
            return False
        self._has_had_a_session = True
        self._speaks = _speak_for_the_program()
        return True

    def _remind(self) -> None:
        try:
            self._due_in.remove(os.getpid())
        except ValueError:  # said, cancelled, or due in the parent of a fork
            return
        # The speaker may have ended without a word, since a forked worker skips atexit.
        if self._speaks or _speak_for_the_program():
            _say(f"This process has not asked for a GPU provider, and runs on the CPU. {_advice()}")


def _speak_for_the_program() -> bool:
    """False if another of the program's processes does, so that workers do not repeat the line.

    The speaker locks the launched process's folder in /proc until it exits, which leaves no file.
    It cannot set a variable, since setenv may move the environment while HIP's threads read it.
    """
    with contextlib.suppress(OSError, KeyError):  # A daemon outlives the process that was launched.
        folder = os.open(f"/proc/{os.environ[startup.LAUNCHED_PID]}", os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(folder)
            return False
    return True


def _say(text: str) -> None:
    with contextlib.suppress(OSError):  # a program may run with no stderr
        os.write(2, f"ortrocm: {text}\n".encode(errors="backslashreplace"))
