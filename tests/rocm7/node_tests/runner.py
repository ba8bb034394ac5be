"""Gives node tests to a worker, and starts another when one crashes or hangs."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time

from ..host import worker_on

TIMEOUT = 300
# The twin says this where the two targets disagree on an output's size, as when a skipped kernel
# would have computed it. What a GPU would answer is then unknown.
_BEYOND_THE_SIMULATOR = "The simulator's twin of a MIGraphX program failed"


class Runner(contextlib.ExitStack):
    """Closing it ends its worker and removes the worker's host. The next test starts new ones."""

    def __init__(self, host, targets):
        super().__init__()
        self._host, self._targets, self._process = host, targets, None

    def record_of(self, case):
        """What became of one test. ortrocm is tried only where stock is right."""
        started = time.monotonic()
        stock = self._ask("stock", case)
        if stock["outcome"] == "right":
            result = self._ask("ortrocm", case)
        else:
            result = {"outcome": "left out", "detail": stock["detail"]}
        if _BEYOND_THE_SIMULATOR in result["detail"] + result.get("printed", ""):
            result["outcome"] = "not simulated"
        seconds = round(time.monotonic() - started, 2)
        return {"name": case.name, "stock": stock["outcome"], **result, "seconds": seconds}

    def _ask(self, side, case):
        if not self._process:
            self._start()
        self._log.truncate(0)
        try:
            self._connection.send((side, case))
            if self._connection.poll(TIMEOUT):
                return {**self._connection.recv(), "printed": self._printed()}
            detail = f"no answer in {TIMEOUT} s"
        except (EOFError, ConnectionError):
            detail = f"exit status {self._process.wait()}"
        result = {"outcome": "crash", "detail": detail, "printed": self._printed()}
        self.close()
        return result

    def _printed(self):
        """MIGraphX's reason for a failure is on stderr alone."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")[-2000:]

    def _start(self):
        self._connection, theirs = multiprocessing.Pipe()
        self.enter_context(self._connection)
        self._log = self.enter_context(tempfile.TemporaryFile("a+b", buffering=0))  # noqa: SIM115
        worker = worker_on(self._host, self._targets, f"{__package__}.worker", theirs.fileno())
        with theirs:
            self._process = subprocess.Popen(
                **self.enter_context(worker),
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.callback(self._stop)

    def _stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)  # The group holds its compilers too.
        self._process.wait()
        self._process = None
