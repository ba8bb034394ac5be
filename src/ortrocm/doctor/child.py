"""Calls a function in a new Python process, which may crash or hang."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import Any

_PROGRAM = """
import sys
sys.path[:] = filter(None, sys.path)  # the working directory may have a json.py
import importlib, json, os
sys.path[:], module, function, arguments, answer = json.loads(sys.argv[1])
try:
    outcome = {"value": getattr(importlib.import_module(module), function)(*arguments)}
except Exception as error:
    outcome = {"error": f"{type(error).__name__}: {error}"}
os.write(answer, json.dumps(outcome).encode())
os._exit(0)
"""
_LAST_LINES = 5


@dataclass(frozen=True)
class Result:
    output: str
    value: Any = None
    error: str | None = None  # the exception that it raised
    death: str | None = None  # how it ended without an answer

    @property
    def problem(self) -> str:
        """What went wrong, to follow a subject."""
        # A failing import prints its reason, and raises an error with no text.
        if self.death or "cannot be imported" in (self.error or ""):
            head = self.death or f"failed. {self.error}"
            last_words = self.output.strip().splitlines()[-_LAST_LINES:]
            return "\n  ".join([head + ":" * bool(last_words and self.death), *last_words])
        return f"failed. {self.error}"


def call(module: str, function: str, *arguments: Any, timeout: float) -> Result:
    with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
        request = json.dumps([sys.path, module, function, arguments, answer.fileno()])
        process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, request],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[answer.fileno()],
        )
        try:
            death = _describe(process.wait(timeout))
        except subprocess.TimeoutExpired:
            death = f"gave no answer in {timeout:g} s"
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(1)  # a process that is stuck in the driver outlives SIGKILL
        answer.seek(0)
        log.seek(0)
        outcome, output = answer.read(), os.fsdecode(log.read())
    return Result(output, **json.loads(outcome)) if outcome else Result(output, death=death)


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"crashed with signal {-status} ({signal.strsignal(-status)})"
