"""Helpers for tests."""

import concurrent.futures
import multiprocessing.connection
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulator.build import distribution
from tests.simulator.hosts import HOSTS, MIB
from tests.simulator.tree import card_folder

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
ROCM = "ROCMExecutionProvider"
MIGRAPHX = "MIGraphXExecutionProvider"
AMD = MIGRAPHX if distribution() in ("migraphx", "plugin") else ROCM

host = pytest.mark.host
builds = pytest.mark.builds
sanitized = pytest.mark.sanitized
amd_builds = builds("rocm", "migraphx")
NO_GUARD = {"ORTROCM_GUARD": "0"}
with_and_without_guard = pytest.mark.parametrize(
    "guarded",
    [
        pytest.param(True, id="guard", marks=host("radeon")),
        pytest.param(False, id="no-guard", marks=host("radeon", env=NO_GUARD)),
    ],
)

# What HIP holds once it has been used: the memory of its queues, and one cached block.
IDLE_HIP = 144 * MIB


def on(name, *values, **options):
    """A parameter set that runs on its own host."""
    return pytest.param(*values, marks=host(name, **options), id=name)


def gpus():
    """The GPUs of the host that this test runs on."""
    return HOSTS[os.environ["SIMULATED_HOST"]].gpus


def card_file(name, node=0):
    return Path(card_folder(gpus()[node]), name)


def open_descriptors():
    return len(os.listdir("/proc/self/fd"))


def in_forked_child(function):
    """Returns what `function` returns, or the exception it raises. A hang ends in a failure."""
    read, write = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            outcome = function()
        except BaseException as error:
            outcome = error
        os.write(write, pickle.dumps(outcome))
        os._exit(0)
    os.close(write)
    with open(read, "rb") as pipe:
        # The parent keeps the time, since a child may hang in its fork handlers already.
        if not multiprocessing.connection.wait([pipe], timeout=30):
            os.kill(pid, signal.SIGKILL)
        data = pipe.read()
    assert os.waitpid(pid, 0)[1] == 0, "the child has hung or crashed"
    return pickle.loads(data)


def in_threads(function, count):
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        return list(pool.map(function, range(count)))


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)


def python(code, **options):
    """Runs code in a new interpreter, which must succeed."""
    result = run(sys.executable, "-c", code, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def cli(*arguments, **options):
    return run(sys.executable, "-m", "ortrocm", *arguments, **options)
