"""Who holds what: `ortrocm devices`, metrics, and the text of an OutOfMemoryError."""

import json
import os
import re
import subprocess
import sys

import pytest

import ortrocm
from ortrocm.loading import unloading
from ortrocm.sizes import GIB, MIB, format_size
from tests.models import chain, mebibytes
from tests.sharing.test_recipes import samples
from tests.sharing.workers import Worker
from tests.support import amd_builds, builds, cli, gpus, host, python

ODD = ":smile: [red]\x1b[2J\n\u6a21\u578b"


@amd_builds
@host("radeon", offline=True)
def test_each_model_is_shown_by_name(driver, tmp_path, monkeypatch):
    monkeypatch.setattr(unloading, "TRIM_AFTER", 1000)  # A trim would change the figures.
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    neighbour = Worker(name="large", run=400)
    neighbour.outcome()
    (path := tmp_path / "small.onnx").write_bytes(chain(256))
    ortrocm.set_process_limit("1GiB")
    small = ortrocm.InferenceSession(path, memory_limit="64MiB")
    resting = ortrocm.InferenceSession(chain(256), name="resting")
    ortrocm.InferenceSession(chain(), name="closed").close()
    resting.unload()
    with pytest.raises(ortrocm.OutOfMemoryError) as caught:
        small.run(None, mebibytes(100))
    small.run(None, mebibytes(1))
    small._lifecycle.owner.record.compiles = 7

    (gpu,) = json.loads(cli("devices", "--json").stdout)["devices"]
    held = small.memory_usage().held
    assert {m["name"]: (m["pid"], m["held"], m["limit"], m["loaded"]) for m in gpu["models"]} == {
        "large": (neighbour.process.pid, driver.gpu.allocated - held, None, True),
        "small.onnx": (os.getpid(), held, 64 * MIB, True),
        "resting": (os.getpid(), 0, GIB, False),
    }
    assert re.search(r"resting +0 B +1 GiB +unloaded", cli("devices").stdout)
    assert "model: small.onnx" in str(caught.value)
    large = format_size(driver.gpu.allocated - held)
    assert f"no reservation, {large} held (large {large})" in str(caught.value)

    command = [sys.executable, "-m", "ortrocm", "metrics", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as exporter:
        try:
            url = exporter.stderr.readline().split()[-1]

            def above_zero(name):
                found = samples(url, f"ortrocm_model_{name}")
                return {sample.labels["model"]: sample.value for sample in found if sample.value}

            assert above_zero("shortages_total").keys() == {"small.onnx"}
            assert above_zero("unloads_total") == {"resting": 1}
            assert above_zero("compiles_total")["small.onnx"] == 7
            assert above_zero("limit_bytes") == {"small.onnx": 64 * MIB, "resting": GIB}
            resting.run(None, mebibytes(1))
            neighbour.kill()
            assert above_zero("loaded") == {"small.onnx": 1, "resting": 1}
        finally:
            exporter.kill()


@builds("rocm")
@host("radeon")
def test_names_stay_text_on_any_terminal(monkeypatch):
    monkeypatch.setattr(sys, "argv", [ODD + "\udcff"])
    session = ortrocm.InferenceSession(chain(256), name=ODD, memory_limit="15GiB", reserve=True)
    spelt_out = r":smile: [red]\x1b[2J\n"
    for encoding, ending, bar in (("utf-8", ODD[-2:], "░"), ("ascii", r"\u6a21\u578b", ".")):
        result = cli("devices", env={**os.environ, "PYTHONIOENCODING": encoding, "COLUMNS": "200"})
        assert result.stdout.count(spelt_out + ending) == 3, result.stderr
        assert bar * 10 in result.stdout
    narrow = cli("devices", env={**os.environ, "PYTHONIOENCODING": "ascii", "COLUMNS": "40"})
    assert (narrow.returncode, narrow.stderr) == (0, "")
    assert json.loads(cli("devices", "--json").stdout)["devices"][0]["models"][0]["name"] == ODD

    with pytest.raises(ortrocm.OutOfMemoryError) as refusal:
        ortrocm.InferenceSession(chain(), memory_limit="1GiB", reserve=True)
    assert (str(refusal.value).count(spelt_out), "\x1b" in str(refusal.value)) == (2, False)
    session.close()


@host("four_shuffled", env={"HIP_VISIBLE_DEVICES": "2,0"})
def test_watching_opens_no_node_twice_and_no_hidden_one():
    code = """if True:
        import sys, time, ortrocm.cli
        opened, rounds = [], iter(range(3))
        sys.addaudithook(lambda event, a: event == "open" and opened.append(str(a[0])))
        def sleep(seconds):
            if next(rounds, None) is None:
                raise KeyboardInterrupt
        time.sleep = sleep
        ortrocm.cli.main(["devices", "--watch"])
        print(*sorted(path for path in opened if path.startswith(("/dev/dri", "/dev/kfd"))))
    """
    output = python(code)
    assert output.count("PCI address") == 4
    visible = sorted(f"/dev/dri/renderD{gpus()[node].render_minor}" for node in (2, 0))
    assert output.splitlines()[-1].split() == [*visible, "/dev/kfd"]
