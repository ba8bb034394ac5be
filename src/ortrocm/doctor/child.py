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
import importlib, json, os, sys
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
    if outcome:
        return Result(output, **json.loads(outcome))
    last_words = output.strip().splitlines()[-_LAST_LINES:]
    return Result(
        output, death="\n  ".join([death + ("." if not last_words else ":"), *last_words])
    )


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"crashed with signal {-status} ({signal.strsignal(-status)})"
