"""Run an unchanged Python program with ortrocm's sessions."""

import argparse
import contextlib
import itertools
import os
import re
import shutil
import signal
from typing import NoReturn

from ortrocm import settings
from ortrocm.cli.ending import remark
from ortrocm.errors import NoDeviceError, warn
from ortrocm.hardware.discovery import Gpu, survey, variables_for_only
from ortrocm.patching import startup
from ortrocm.sharing import admission
from ortrocm.sizes import parse_limit

# Switches that make Python skip PYTHONPATH or sitecustomize, among those that take no value.
_ISOLATING = re.compile(r"-[bBdiOPqRsuvx]*([EIS])")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--memory-limit", help="for each session, such as 6GiB or 50%%")
    parser.add_argument(
        "--device",
        help='an index, PCI address or UUID, or "auto", which becomes device 0; or "cpu"',
    )
    parser.add_argument(
        "--require-gpu", action="store_true", help="make falling back on the CPU an error"
    )
    parser.add_argument(
        "--as-cuda",
        action="store_true",
        help="list CUDA, for libraries that know nothing else; this also puts on the GPU "
        "models that a program keeps off AMD's provider on purpose",
    )
    parser.add_argument(
        "--while-compiling",
        choices=settings.WHILE_COMPILING,
        help="whether a run waits for MIGraphX to compile its shape, or is answered by the CPU",
    )
    parser.add_argument("--verbose", action="store_true", help="print each session's plan")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="-- COMMAND")


def execute(arguments: argparse.Namespace) -> int:
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command or not command[0]:
        raise ValueError("Give a command, like: ortrocm run --memory-limit 6GiB -- python app.py")
    _refuse_isolated_python(command)
    if arguments.memory_limit is not None:
        parse_limit(arguments.memory_limit, "--memory-limit")
        os.environ["ORTROCM_MEMORY_LIMIT"] = arguments.memory_limit
    if arguments.require_gpu:
        os.environ["ORTROCM_REQUIRE_GPU"] = "1"
    if arguments.while_compiling:
        os.environ["ORTROCM_WHILE_COMPILING"] = arguments.while_compiling
    wanted = settings.session_settings(settings.Keywords(), {})
    if setting := settings.cpu_setting(arguments.device):
        if wanted.require_gpu:
            required = "--require-gpu" if arguments.require_gpu else "ORTROCM_REQUIRE_GPU"
            named = setting if arguments.device is None else "--device"
            raise ValueError(f"{named}=cpu contradicts {required}. Leave one of them out.")
        os.environ["ORTROCM_DEVICE"] = "cpu"
    elif arguments.device is not None:
        os.environ.pop("ORTROCM_DEVICE", None)
        if not settings.is_auto(arguments.device):
            os.environ.update(variables_for_only(survey().find(arguments.device, "--device")))
        elif gpus := admission.candidates():
            os.environ.update(variables_for_only(_place(admission.Request(gpus, wanted.limit))))
        elif wanted.require_gpu:
            raise NoDeviceError(f"--device auto finds no GPU. {survey().describe()}")
    flags = {startup.AS_CUDA: arguments.as_cuda, startup.VERBOSE: arguments.verbose}
    startup.patch_children(startup.LAUNCHED, *filter(flags.get, flags))
    os.environ[startup.LAUNCHED_PID] = str(os.getpid())
    try:
        _become(command)
    except OSError as error:
        remark(f"cannot run {command[0]!r}: {error.strerror}")
        return 127 if isinstance(error, FileNotFoundError) else 126


def _place(request: admission.Request) -> Gpu:
    # The claim shows other launchers this choice; the program's sessions will claim the memory.
    admitted = admission.admit(request, expects_memory=False)
    if admitted.holding:
        admitted.holding.keep_across_exec()
    if admitted.problems:
        warn(admitted.caveat)
    return admitted.gpu


def _refuse_isolated_python(command: list[str]) -> None:
    words = _after_env(command)
    with contextlib.suppress(OSError), open(shutil.which(words[0]) or "", "rb") as file:
        if file.read(2) == b"#!":
            words = _after_env(os.fsdecode(file.readline(256)).split() or words)
    if not os.path.basename(words[0]).startswith("python"):
        return
    for previous, word in itertools.pairwise(words):
        if match := _ISOLATING.match(word):
            raise ValueError(
                f"Python's -{match[1]} keeps ortrocm out of `{' '.join(words)}`. Start it "
                "without that switch, or call ortrocm.patch() in the program."
            )
        is_switch = word.startswith("-") and not word.startswith(("-c", "-m"))
        if not is_switch and previous not in ("-W", "-X"):
            return


def _after_env(words: list[str]) -> list[str]:
    if os.path.basename(words[0]) != "env":
        return words
    return list(itertools.dropwhile(lambda w: w.startswith("-") or "=" in w, words[1:])) or words


def _become(command: list[str]) -> NoReturn:
    """With no process in between, signals and the exit status need no forwarding."""
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)
