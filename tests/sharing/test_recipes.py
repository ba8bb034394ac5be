"""Runs the docs' own text. Servers listen on a network that has only loopback."""

import concurrent.futures
import contextlib
import os
import re
import shlex
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

import ortrocm
from ortrocm.sharing.ledger import current_claims, current_models
from ortrocm.sizes import GIB
from tests.models import chain, rows
from tests.sharing.recipes import recipe, recipes
from tests.support import amd_builds, builds, host, run

APP = """
import os
import numpy, ortrocm

sessions = [ortrocm.InferenceSession("model.onnx", name=name) for name in "abc"]

def app(environ, start_response):
    values = [s.run(None, {"x": numpy.ones((1, 8), "f")})[0].sum() for s in sessions]
    start_response("200 OK", [])
    return [f"{os.getpid()} {sum(values)}".encode()]
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with a model. The commands on the path are this Python's."""
    (tmp_path / "model.onnx").write_bytes(chain())
    (tools := tmp_path / "bin").mkdir()
    for name in ("gunicorn", "ortrocm"):
        (tools / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {name} "$@"')
        (tools / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tools}:{os.environ['PATH']}")
    for name in ("HOME", "XDG_RUNTIME_DIR"):  # gunicorn keeps a control socket there
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("PORT", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@contextlib.contextmanager
def serving(command, **options):
    arguments = ["sh", "-c", f"exec env {command}"]
    with subprocess.Popen(arguments, start_new_session=True, text=True, **options) as server:
        try:
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def fetch(url):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, timeout=100) as response:
        return response.read().decode()


def samples(url, name):
    families = text_string_to_metric_families(fetch(url))
    return [sample for family in families for sample in family.samples if sample.name == name]


def executed(heading):
    names = {"ortrocm": ortrocm, "feed": rows(), "feeds": [rows()] * 3}
    exec(recipe(heading), names)
    return names


def test_every_recipe_is_in_a_test():
    tests = Path(__file__).read_text() + Path("tests/examples/test_torchserve.py").read_text()
    used = set(re.findall(r'(?:recipe|executed)\("([^"]+)"\)', tests))
    # That one installs packages, and then starts the script that test_torchserve.py starts.
    assert {heading for heading, _ in recipes()} - used == {"TorchServe"}


@builds("rocm")
@host("radeon", offline=True)
def test_gunicorn_reloads_without_losing_a_request_and_one_exporter_shows_all(folder, driver):
    (folder / "app.py").write_text(APP)
    done, most_booked = threading.Event(), 0

    def wait_for(condition):
        nonlocal most_booked
        deadline = time.monotonic() + 100
        while not condition():
            assert master.poll() is None
            assert time.monotonic() < deadline
            most_booked = max(most_booked, sum(claim.booked for claim in current_claims()[0]))
            time.sleep(0.02)

    def workers():
        models = [model for model in current_models() if model.row.loaded]
        return {model.pid for model in models} if len(models) == 6 else set()

    def keep_asking():
        while not done.wait(0.05):
            answers.append(fetch("http://127.0.0.1:8000").split())

    with serving(recipe("gunicorn")) as master, concurrent.futures.ThreadPoolExecutor() as threads:
        wait_for(workers)
        old, answers = workers(), []
        # A client that has yet to send its request keeps an old worker, and its booking, there.
        with socket.create_connection(("127.0.0.1", 8000)) as slow:
            asking = threads.submit(keep_asking)
            try:
                wait_for(lambda: answers)
                starts = driver.starts
                master.send_signal(signal.SIGHUP)
                wait_for(lambda: driver.starts == starts + 2)
                time.sleep(1)
                slow.sendall(b"GET / HTTP/1.0\r\n\r\n")
                assert b"200 OK" in slow.recv(100)
                slow.close()
                wait_for(lambda: workers() and not workers() & old)
                wait_for(lambda: asking.done() or int(answers[-1][0]) not in old)
            finally:
                done.set()
        asking.result()
        assert {total for _, total in answers} == {"24.0"}
        assert 12 * GIB < most_booked < 14 * GIB

        with serving(recipe("Metrics"), stderr=subprocess.PIPE) as exporter:
            held = samples(exporter.stderr.readline().split()[-1], "ortrocm_model_held_bytes")
        series = sorted((int(sample.labels["pid"]), sample.labels["model"]) for sample in held)
        assert series == [(pid, name) for pid in sorted(workers()) for name in "abc"]
        # By process, since an old worker may still be on its way out. See Process in state.h.
        allocated = {p[0]: p[1] - p[9] - p[17] for p in driver.processes}
        for pid in workers():
            assert sum(s.value for s in held if s.labels["pid"] == str(pid)) == allocated[pid]
        shown = run("sh", "-c", recipe("Who holds what")).stdout
        assert (shown.count("6.4 GiB  loaded"), shown.count("6.4 GiB reserved")) == (6, 2)


@amd_builds
@host("two_radeons", offline=True)
def test_the_python_recipes(folder):
    with executed("For one session")["session"]:
        assert [claim.booked for claim in current_claims()[0]] == [5 * GIB]
        executed("In a service's own process")
        (limit,) = samples("http://127.0.0.1:9746", "ortrocm_session_memory_limit_bytes")
        assert limit.value == 5 * GIB

    pool = executed("SessionPool")
    chained = executed("Keeping results on the GPU")
    for (y,) in (pool["outputs"], pool["future"].result(), *pool["results"], chained["outputs"]):
        np.testing.assert_array_equal(y, rows()["x"])

    with executed("For a process")["session"]:
        assert 15 * GIB < sum(claim.booked for claim in current_claims()[0]) < 15.5 * GIB


@builds("rocm")
@host("two_radeons")
def test_multiprocessing_and_shared_ledgers(folder, driver, monkeypatch):
    preamble = "import numpy, ortrocm\nfeeds = [{'x': numpy.ones((1, 8), 'f')}] * 4\n"
    ending = "    print(numpy.sum(results))\n"
    (folder / "main.py").write_text(preamble + recipe("multiprocessing") + ending)
    assert run(sys.executable, "main.py").stdout == "32.0\n"
    assert sum(gpu.gemms for gpu in driver.gpus) == 4

    shared = folder / "shared"
    script = recipe("Sharing a ledger").replace("sudo ", "").replace("/run/ortrocm", str(shared))
    assert run("sh", "-ec", script + "printenv ORTROCM_LEDGER_DIR").stdout == f"{shared}\n"
    assert stat.S_IMODE(shared.stat().st_mode) == 0o1777
    for name, value in re.findall(r'name: (ORTROCM_\w+), value: "?([^" ]+)', recipe("Kubernetes")):
        monkeypatch.setenv(name, str(shared) if value == "/ledger" else value)
    with ortrocm.InferenceSession("model.onnx"):
        assert sum(claim.booked for claim in current_claims()[0]) == 5 * GIB
        assert list(shared.glob("*.claim"))
