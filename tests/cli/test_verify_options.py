"""What `ortrocm verify` is told on its command line reaches the comparison."""

import json

import numpy as np
import pytest

from ortrocm.cli import main
from tests.models import chain
from tests.support import builds, host

pytestmark = builds("migraphx", "plugin")


@pytest.fixture
def verify(tmp_path, capfd):
    """Gives the verdict."""
    (path := tmp_path / "model.onnx").write_bytes(chain())

    def command(*arguments):
        main(["verify", str(path), "--json", *map(str, arguments)])
        return json.loads(capfd.readouterr().out)["verdict"]

    return command


@host("radeon")
def test_each_tolerance_bounds_its_own_kind_of_error(verify, driver, tmp_path):
    driver.wrong_answers = 50  # Outputs of 1,000 to 2,000 are then wrong by 500 to 1,000.
    x = np.random.default_rng(0).uniform(1000, 2000, (4, 8)).astype(np.float32)
    np.savez(inputs := tmp_path / "inputs.npz", x=x)
    wanted = {
        "--rtol=0.1": "different",
        "--rtol=0.9": "same",
        "--atol=100": "different",
        "--atol=1100": "same",
    }
    assert {bound: verify("--inputs", inputs, bound) for bound in wanted} == wanted


@host("two_radeons")
def test_the_device_and_the_options_reach_the_provider(verify, driver, capfd):
    assert verify("--device", "1", "--option", "migraphx_fp16_enable=1") == "same"
    assert [gpu.gemms > 0 for gpu in driver.gpus[:2]] == [False, True]
    assert main(["cache", "--json"]) == 0
    entries = json.loads(capfd.readouterr().out)["entries"]
    assert [entry["precision"] for entry in entries] == ["fp16"]
