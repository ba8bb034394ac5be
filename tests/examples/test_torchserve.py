"""examples/torchserve, in a real TorchServe on a network that has only loopback."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from ortrocm.sizes import GIB, MIB
from tests.models import chain, rows
from tests.sharing.recipes import recipe
from tests.support import builds, card_file, host, run

pytestmark = [pytest.mark.torchserve, builds("migraphx")]
SERVE = Path("examples/torchserve/serve.py").resolve()
INPUTS = {"x": rows()["x"].tolist()}


def fetch(port, path, body=None, key=""):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{port}/{path}", data, headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read().decode()


def eventually(function):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, json.JSONDecodeError):
            if result := function():
                return result
        time.sleep(0.2)
    pytest.fail("TorchServe did not get there; its log is in the captured output")


@pytest.fixture
def predict(tmp_path):
    (tmp_path / "model.onnx").write_bytes(chain())
    (tmp_path / "config.properties").write_text("metric_time_interval=2")
    env = {**os.environ, "TEMP": str(tmp_path), "TMPDIR": str(tmp_path)}
    command = [sys.executable, SERVE, "model.onnx"]
    with subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True) as server:
        try:
            keys = eventually(lambda: json.loads((tmp_path / "key_file.json").read_text()))
            key = keys["inference"]["key"]
            eventually(lambda: fetch(8080, "ping", key=key))
            yield lambda body: json.loads(fetch(8080, "predictions/onnx", body, key))
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def gauges(name):
    pattern = rf'^{name}{{.*DeviceId="(\d)".*}} (\S+)'
    return {int(gpu): float(v) for gpu, v in re.findall(pattern, fetch(8082, "metrics"), re.M)}


@host("four_shuffled", env={"HIP_VISIBLE_DEVICES": "2,0"}, offline=True)
def test_each_worker_uses_its_gpu_and_the_metrics_need_no_nvidia_smi(predict, driver):
    def both_have_served():
        assert predict(INPUTS) == {"y": INPUTS["x"]}
        return [gpu.gemms > 0 for gpu in driver.gpus[:4]] == [True, False, True, False]

    eventually(both_have_served)
    for wrong in ({"z": []}, {"x": [1]}):
        with pytest.raises(urllib.error.HTTPError, match="400") as refusal:
            predict(wrong)
        refusal.value.close()

    driver.occupy(2, graphics=8 * GIB)
    card_file("gpu_busy_percent", 2).write_text("37\n")
    eventually(lambda: gauges("GPUUtilization") == {0: 37, 1: 0})
    used = {0: 8 * GIB + driver.held[2], 1: driver.held[0]}
    in_megabytes = pytest.approx({gpu: size / MIB for gpu, size in used.items()})
    eventually(lambda: gauges("GPUMemoryUsed") == in_megabytes)
    assert gauges("GPUMemoryUtilization")[0] == pytest.approx(100 * used[0] / (16 * GIB))


@host("no_gpu", offline=True)
def test_the_same_handler_serves_on_the_cpu(predict, driver, tmp_path):
    assert predict(INPUTS) == {"y": INPUTS["x"]}
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    printed = run("sh", "-ec", recipe("A request"), cwd=tmp_path, env=env).stdout
    answer, end = json.JSONDecoder().raw_decode(printed)
    assert answer == {"y": [list(range(1, 9))]}
    assert "ts_inference_requests_total" in printed[end:]
    assert driver.starts == 0
