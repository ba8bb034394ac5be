"""Runs a generator in a new Python process, which may crash or hang.

Each dictionary that it yields is sent at once, so what it had found out survives it. Pipes carry
everything: the disk may be full, and there may be no temporary folder.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from ortrocm.doctor.shell import Changes
from ortrocm.text import printable

_MARK = "ortrocm-doctor: "  # a sitecustomize can print to stdout too
_BUSY_MARK = b"ortrocm-doctor is busy: "
_BUSY = re.compile(_BUSY_MARK + rb"(.*)\n")
_POLL_SECONDS = 0.5
_PROGRAM = f"""
import sys
sys.path[:] = filter(None, sys.path)  # the working directory may have a json.py
import ctypes, importlib, json, os, resource, signal
sys.path[:], parent, module, function, arguments = json.loads(sys.argv[1])
ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: end with the doctor, however it ends
if os.getppid() != parent:
    os._exit(1)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
answers = open(os.dup(1), "w")
os.dup2(2, 1)

def send(facts):
    with open("/proc/self/maps", "rb") as maps:
        files = dict.fromkeys(os.fsdecode(line.split(None, 5)[-1].rstrip()) for line in maps)
    libraries = [path for path in files if ".so" in path]
    print("\\n{_MARK}" + json.dumps(dict(facts, libraries=libraries)), file=answers, flush=True)

try:
    for facts in getattr(importlib.import_module(module), function)(*arguments):
        send(facts)
    send(dict(error=None))
except Exception as error:
    send(dict(error=f"{{type(error).__name__}}: {{error}}"))
os._exit(0)
"""
Progress = Callable[[str], object]  # It is told what the child is busy with.

_MOST_LINES, _LONGEST_LINE = 5, 600
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
# ONNX Runtime's log: the time, then [severity:category:session, file:line function].
_LOG_PREFIX = re.compile(r"\d{4}-\d\d-\d\d [\d:.]+ \[([VIWEF]):[^\]]*\] ")
_REASON = re.compile(
    r"error|fail|fault|cannot|can't|not found|invalid|illegal|abort|what\(\)|mismatch|no such",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Result:
    output: str  # its stdout and stderr
    facts: dict[str, Any] = field(default_factory=dict)
    death: str | None = None  # how it ended, if not by returning or raising
    hung: bool = False

    @property
    def error(self) -> str:
        """The exception that it raised."""
        return self.facts.get("error") or ""

    @property
    def failed(self) -> bool:
        return bool(self.error or self.death)

    @property
    def libraries(self) -> list[str]:
        """The files that the loader had mapped, when it last reported."""
        return list(self.facts.get("libraries", ()))

    @property
    def said(self) -> list[str]:
        """What it wrote, without the verbose log and the frames of tracebacks."""
        kept, verbose = [], False
        for line in _COLOUR.sub("", self.output).splitlines():
            prefix = _LOG_PREFIX.match(line)
            if prefix or not line.startswith(" "):  # an indented line goes on from the last
                verbose = line.startswith("Traceback (") or bool(prefix and prefix[1] in "VI")
            if not verbose and (text := line[prefix.end() if prefix else 0 :].strip()):
                kept.append(text)
        return list(dict.fromkeys(kept))

    @property
    def evidence(self) -> str:
        """All that can name a cause."""
        return "\n".join([self.error, *self.said])

    @property
    def problem(self) -> str:
        """What went wrong, to follow a subject.

        The exception often has no reason: MIGraphX writes its own to stderr, as do a failing import
        and a library that aborts. The first such line is the cause, and the rest follow from it.
        """
        news = [line for line in self.said if line[-80:] not in self.error]
        reasons = [line for line in news if _REASON.search(line)][:_MOST_LINES]
        if self.death:
            reasons = list(dict.fromkeys([*reasons, *news[-2:]]))
        head = [f"{self.death}."] if self.death else f"failed. {self.error}".splitlines()
        quoted = (f"it wrote: {_shortened(line)}" for line in reasons or news[-_MOST_LINES:])
        return "\n  ".join(printable(line.strip()) for line in (*head, *quoted))


def say_busy(activity: str) -> None:
    """In the child: tells `call` of sound work that may take any time. One write is never split."""
    os.write(2, _BUSY_MARK + activity.encode() + b"\n")


def call(
    module: str,
    function: str,
    *arguments: Any,
    timeout: float,
    changes: Changes | None = None,
    progress: Progress = lambda _: None,
) -> Result:
    """The timeout starts again whenever the child says that it is busy, and `progress` is told."""
    request = json.dumps([sys.path, os.getpid(), module, function, arguments])
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", **(changes or {})}
    process = subprocess.Popen(
        [sys.executable, "-c", _PROGRAM, request],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={name: value for name, value in environment.items() if value is not None},
    )
    try:
        answers, output, hung = _wait(process, timeout, progress)
    finally:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=1)  # a process that is stuck in the driver outlives SIGKILL
    facts, output = {}, _BUSY.sub(b"", output)
    for answer in re.findall(rf"^{_MARK}(.*)\n", os.fsdecode(answers), re.MULTILINE):
        facts.update(json.loads(answer))
    if "error" in facts:
        return Result(os.fsdecode(output), facts)
    death = f"gave no answer in {timeout:g} s" if hung else _describe(process.returncode)
    return Result(os.fsdecode(output), facts, death, hung)


def _wait(
    process: "subprocess.Popen[bytes]", timeout: float, progress: Progress
) -> tuple[bytes, bytes, bool]:
    """Its stdout and stderr, and whether its time ran out."""
    deadline, read = monotonic() + timeout, 0
    while True:
        try:
            return *process.communicate(timeout=_POLL_SECONDS), False
        except subprocess.TimeoutExpired as expiry:
            answers, output = expiry.stdout or b"", expiry.stderr or b""
        for busy in _BUSY.finditer(output, read):
            progress(os.fsdecode(busy[1]))
            deadline, read = monotonic() + timeout, busy.end()
        if monotonic() > deadline:
            return answers, output, True


def _describe(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"crashed with signal {-status} ({signal.strsignal(-status)})"


def _shortened(line: str) -> str:
    """A chain of messages ends with its cause, so the middle goes."""
    half = _LONGEST_LINE // 2
    return line if len(line) <= _LONGEST_LINE else f"{line[:half]} ... {line[-half:]}"
