"""Stock ONNX Runtime, in a process that has no ortrocm and a GPU to itself.

Stock cannot be trusted after a shortage, so it never meets one: limits, other programs and
refusals touch only ortrocm's GPU. It is given one run at a time, because MIGraphX's provider
mixes up runs that overlap.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection

import onnxruntime

from tests.differential.hangs import SHOW_THREADS
from tests.differential.program import Program, outcome
from tests.simulator.plugin.stock import session_class


@contextlib.contextmanager
def stock_program(folder):
    """Yields a function that takes a step of `Program` on stock, and returns its outcome."""
    folder = tempfile.mkdtemp(dir=folder)  # for model files of its own, which never change
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-X", "faulthandler", "-m", __name__, str(theirs.fileno()), folder]
    environment = {**os.environ, "HIP_VISIBLE_DEVICES": "1"}

    def take_step(*step):
        ours.send(step)
        return ours.recv()

    with subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]), ours:
        theirs.close()
        yield take_step


def _serve(connection, program):
    with contextlib.suppress(EOFError):
        while True:
            step, *arguments = connection.recv()
            connection.send(outcome(getattr(program, step), *arguments))


if __name__ == "__main__":
    faulthandler.register(SHOW_THREADS)
    onnxruntime.set_default_logger_severity(4)
    _serve(Connection(int(sys.argv[1])), Program(session_class(), sys.argv[2]))
