"""Runs the text of docs/deploying.md, on a network that has only loopback."""

import json
import subprocess
import time
import urllib.error
import urllib.request

from ortrocm.sharing.ledger import current_models
from tests.sharing.recipes import recipes
from tests.sharing.test_recipes import fetch, folder, serving  # noqa: F401
from tests.support import builds, host

from .support import slow_compiles, times, wait_for

TIMEOUT = 8  # A worker must import ONNX Runtime within it, on a busy machine.


def ask(path, rows=None):
    """None while the server is not up, or not ready."""
    body = rows and json.dumps(rows).encode()
    try:
        return json.loads(fetch(urllib.request.Request(f"http://127.0.0.1:8000{path}", body)))
    except urllib.error.HTTPError as error:
        error.close()
        if error.code != 503:
            raise
    except urllib.error.URLError:
        pass


@builds("migraphx")
@host("radeon", offline=True)
def test_gunicorn_serves_through_a_compile_that_outlasts_its_timeout(folder, driver):  # noqa: F811
    page = dict(recipes(["deploying.md"]))
    (folder / "app.py").write_text(page["Warming and readiness"])
    (folder / "model.onnx").write_bytes(times(2))
    command = page["gunicorn"].replace("--timeout 30", f"--timeout {TIMEOUT}")
    assert command != page["gunicorn"]

    def answers():
        return ask("/", [[1.5] * 8]) == [[3.0] * 8]

    def workers():
        return {model.pid for model in current_models()}

    with slow_compiles(folder) as gate, serving(command, stderr=subprocess.DEVNULL):
        wait_for(lambda: driver.compiles and len(workers()) == 2)
        first, end = workers(), time.monotonic() + TIMEOUT + 2
        wait_for(answers)
        while time.monotonic() < end:
            assert not ask("/ready")
            time.sleep(0.25)
        assert driver.gpu.gemms == 0
        gate.unlink()
        wait_for(lambda: all(ask("/ready") for _ in range(10)) and driver.gpu.gemms >= 2)
        gemms = driver.gpu.gemms
        assert answers()
        assert (driver.compiles, driver.gpu.gemms > gemms, workers()) == (1, True, first)
