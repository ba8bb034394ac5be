"""The judge of hangs, which decides whether a long search on a busy machine can be believed."""

import signal
import subprocess
import sys

import pytest

from tests.differential import hangs

WORK = "import time\nwhile time.process_time() < 0.8: pass"
FOR_A_CHILD = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {WORK!r}])"


def status_of(code):
    with subprocess.Popen([sys.executable, "-c", code]) as process:
        return hangs.wait(process, lambda: 0, patience=0.3)


@pytest.mark.parametrize("code", [WORK, FOR_A_CHILD], ids=["itself", "its-child"])
def test_a_slow_step_is_no_hang(code):
    assert status_of(code) == 0


def test_a_deadlock_is_a_hang(capsys):
    code = "import threading; lock = threading.Lock(); lock.acquire(); lock.acquire()"
    assert status_of(code) == -signal.SIGUSR1
    assert "A hang" in capsys.readouterr().err


def test_an_endless_loop_is_a_hang(monkeypatch):
    monkeypatch.setattr(hangs, "MOST_CPU_SECONDS", 0.2)
    assert status_of("while True: pass") == -signal.SIGUSR1
