"""`device="cpu"`, as a keyword, a variable and a flag."""

import json
import sys

import numpy as np
import onnxruntime
import pytest

import ortrocm
from tests.models import chain, rows
from tests.support import AMD, CPU, CUDA, amd_builds, builds, cli, host


class TorchDevice:
    type, index = "cpu", None

    def __str__(self):
        return "cpu"


def assert_on_the_cpu(runner):
    feed = rows()
    np.testing.assert_array_equal(runner.run(None, feed)[0], feed["x"])


@builds("rocm", "migraphx", "plugin", "cpu")
@host("two_radeons")
def test_it_means_the_cpu_without_a_warning_and_without_hip(driver, monkeypatch):
    hard_coded = [(CUDA, {"device_id": 0}), CPU]
    sessions = [ortrocm.InferenceSession(chain(), device=d) for d in ("cpu", " CPU", TorchDevice())]
    sessions.append(ortrocm.InferenceSession(chain(), providers=hard_coded, device="cpu"))
    with monkeypatch.context() as changes:
        changes.setenv("ORTROCM_REQUIRE_GPU", "1")  # this session has asked for the CPU itself
        sessions.append(ortrocm.InferenceSession(chain(), device="cpu"))
    monkeypatch.setenv("ORTROCM_DEVICE", "cpu")
    sessions += [ortrocm.InferenceSession(chain(), providers=p) for p in (None, hard_coded)]
    for session in sessions:
        assert (session.get_providers(), session.plan.device) == ([CPU], None)
        assert_on_the_cpu(session)
    for devices in (None, ["cpu"]):
        with ortrocm.SessionPool(chain(), devices=devices) as pool:
            assert_on_the_cpu(pool)
    assert driver.starts == 0


@amd_builds
@host("radeon")
def test_a_keyword_that_names_a_gpu_beats_the_variable(monkeypatch):
    monkeypatch.setenv("ORTROCM_DEVICE", "cpu")
    assert ortrocm.InferenceSession(chain(), device=0).plan.provider == AMD


def test_what_contradicts_it_is_refused(monkeypatch):
    with pytest.raises(ortrocm.ProviderError, match="device='cpu' contradicts require_gpu=True"):
        ortrocm.InferenceSession(chain(), device="cpu", require_gpu=True)
    with pytest.raises(ValueError, match="on GPUs or on the CPU"):
        ortrocm.SessionPool(chain(), devices=["cpu", 0])
    with pytest.raises(ValueError, match="compared with the CPU"):
        ortrocm.verify(chain(), device="cpu")
    monkeypatch.setenv("ORTROCM_DEVICE", "cpu")
    with pytest.raises(ortrocm.ProviderError, match="DEVICE='cpu' contradicts require_gpu=True"):
        ortrocm.InferenceSession(chain(), require_gpu=True)
    monkeypatch.setenv("ORTROCM_REQUIRE_GPU", "1")
    with pytest.raises(ortrocm.ProviderError, match="contradicts ORTROCM_REQUIRE_GPU"):
        ortrocm.InferenceSession(chain())


def test_providers_that_are_attached_cannot_be_left_out():
    options = onnxruntime.SessionOptions()
    options.set_provider_selection_policy(onnxruntime.OrtExecutionProviderDevicePolicy.PREFER_GPU)
    with pytest.raises(ValueError, match="have providers attached"):
        ortrocm.InferenceSession(chain(), options, device="cpu")


@builds("migraphx")
@host("radeon")
def test_the_commands(driver, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(chain())
    result = cli("bench", "--device", "cpu", "--json")
    assert (json.loads(result.stdout)["plan"]["provider"], result.stderr) == (CPU, "")
    program = f"""if True:
        from onnxruntime import InferenceSession
        InferenceSession({str(path)!r}, providers=[{CPU!r}])
        hard_coded = [({AMD!r}, dict(device_id=0))]
        print(InferenceSession({str(path)!r}, providers=hard_coded).get_providers())
    """
    result = cli("run", "--device", "cpu", "--", sys.executable, "-c", program)
    assert (result.stdout, result.stderr, driver.starts) == (f"{[CPU]}\n", "", 0)

    for command, message in (
        (("run", "--device=cpu", "--require-gpu", "--", "true"), "contradicts --require-gpu"),
        (("compile", path, "--device=cpu"), "Only a GPU has programs to compile"),
    ):
        result = cli(*command)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr
