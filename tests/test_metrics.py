import re
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

import ortrocm
from ortrocm.metrics import Collector
from ortrocm.sizes import GIB, MIB
from tests.compiling.support import wait_for
from tests.models import chain, mebibytes, rows
from tests.support import amd_builds, builds, card_file, cli, host, python

RADEON = "0000:03:00.0"


@pytest.fixture
def metric():
    registry = CollectorRegistry(auto_describe=True)
    registry.register(Collector())
    return lambda name, **labels: registry.get_sample_value(f"ortrocm_{name}", labels)


@host("four_shuffled", env={"HIP_VISIBLE_DEVICES": "0"})
def test_every_physical_gpu_is_read_at_each_scrape(driver, metric):
    assert metric("gpu_memory_used_bytes", gpu=RADEON) == 0
    driver.occupy(1, compute=GIB, graphics=2 * GIB)
    card_file("gpu_busy_percent", 1).write_text("37\n")
    sizes = [metric(f"gpu_memory_{kind}_bytes", gpu=RADEON) for kind in ("total", "free", "used")]
    assert sizes == [12 * GIB, 9 * GIB, 3 * GIB]
    assert metric("gpu_utilization_ratio", gpu=RADEON) == 0.37

    card_file("mem_info_vram_used", 1).write_text("")
    card_file("gpu_busy_percent", 1).unlink()
    for reading in ("memory", "utilization"):
        assert metric("gpu_readable", gpu=RADEON, reading=reading) == 0
        assert metric("gpu_readable", gpu="0000:83:00.0", reading=reading) == 1
    assert metric("gpu_memory_used_bytes", gpu=RADEON) is None
    assert metric("gpu_utilization_ratio", gpu=RADEON) is None
    assert (driver.starts, "onnxruntime" in sys.modules) == (0, False)


@amd_builds
@host("radeon")
def test_sessions_claims_and_mishaps(driver, metric, tmp_path):
    driver.handle_workspace = 0
    (tmp_path / "chain.onnx").write_bytes(chain(256))
    session = ortrocm.InferenceSession(
        tmp_path / "chain.onnx", memory_limit="64MiB", reserve=True, pad=False
    )
    session.run(None, mebibytes(2))
    labels = {"gpu": RADEON, "session": "1", "model": "chain.onnx"}
    assert metric("session_memory_held_bytes", **labels) == driver.gpu.allocated
    assert metric("session_memory_peak_bytes", **labels) == driver.gpu.allocated_peak
    assert metric("session_memory_limit_bytes", **labels) == 64 * MIB
    assert metric("gpu_claims", gpu=RADEON) == 1
    assert metric("gpu_reserved_bytes", gpu=RADEON) == 64 * MIB
    assert metric("gpu_claims_held_bytes", gpu=RADEON) == driver.gpu.allocated

    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run(None, mebibytes(100))
    with pytest.warns(ortrocm.CpuFallbackWarning):
        ortrocm.InferenceSession(chain(), providers=["OpenVINOExecutionProvider"])
    assert (metric("out_of_memory_errors_total"), metric("cpu_fallbacks_total")) == (1, 1)
    ortrocm.set_process_limit("48MiB")
    assert metric("session_memory_limit_bytes", **labels) == 48 * MIB
    session.close()
    assert metric("session_memory_held_bytes", **labels) is None
    assert metric("gpu_claims", gpu=RADEON) == 0


@builds("migraphx", "plugin")
@host("radeon")
def test_padded_runs_are_counted(tmp_path):
    def padded_runs():
        (family,) = (f for f in Collector().collect() if f.name == "ortrocm_model_padded_runs")
        return {sample.labels["model"]: sample.value for sample in family.samples}

    (path := tmp_path / "chain.onnx").write_bytes(chain())
    with ortrocm.InferenceSession(path) as session:
        session.run(None, rows(4))
        assert padded_runs() == {"chain.onnx": 0}
        for count in (3, 4, 2, 1):
            session.run(None, rows(count))
        wait_for(lambda: padded_runs() == {"chain.onnx": 3})  # It is published in the background.


@host("partitioned_mi300_one_address", offline=True)
def test_the_exporter_listens_on_loopback(driver):
    command = [sys.executable, "-u", "-m", "ortrocm", "metrics"]  # unbuffered, as in many images
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as exporter:
        try:
            url = exporter.stderr.readline().split()[-1]
            listening = subprocess.check_output(["ss", "-Hltn"], text=True).split()[3::5]
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(url) as response:
                text = response.read().decode()
            second = cli("metrics")
        finally:
            exporter.send_signal(signal.SIGINT)
    assert (listening, exporter.returncode, driver.starts) == (["127.0.0.1:9746"], 130, 0)
    families = {family.name: family for family in text_string_to_metric_families(text)}
    totals = {s.labels["gpu"]: s.value for s in families["ortrocm_gpu_memory_total_bytes"].samples}
    assert list(totals.values()) == [24 * GIB] * 8
    assert (second.returncode, "Change --port" in second.stderr) == (1, True)


def test_without_the_extra_or_with_a_bad_port():
    code = """if True:
        import sys, ortrocm.cli
        sys.modules["prometheus_client"], sys.stderr = None, sys.stdout
        ortrocm.cli.main(["metrics"])
    """
    assert "[metrics] extra" in python(code)
    assert "between 0 and 65535" in cli("metrics", "--port", "70000").stderr


def test_the_docs_name_every_series():
    documented = set(re.findall(r"`(\w+)`", Path("docs/metrics.md").read_text()))
    for family in Collector().collect():
        suffix = "_total" if family.type == "counter" else ""
        assert family.name.removeprefix("ortrocm_") + suffix in documented
