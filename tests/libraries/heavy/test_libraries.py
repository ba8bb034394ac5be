"""Libraries that take long to install or to run, unchanged. `nox -s libraries` runs these."""

import re
import sys
from pathlib import Path

import numpy as np
import pytest

from ortrocm.sizes import MIB
from tests.libraries.heavy.models import SPOKEN, folder_for
from tests.support import AMD, CPU, MIGRAPHX, amd_builds, builds, cli, host, run

PROGRAMS = {
    "rembg": "cut_out.py",
    "insightface": "recognise.py",
    "kokoro_onnx": "narrate.py",
    "onnx_asr": "transcribe.py",
    "optimum": "extract.py",
    "sentence_transformers": "encode.py",
}
# These never ask for the provider that this build has.
NEED_AS_CUDA = ("rembg", "insightface") if AMD == MIGRAPHX else ("insightface",)
ONE_BUILD = {
    # MIGraphX compiles these in their first run, and their graphs are beyond its stand-in.
    "kokoro_onnx": builds("rocm"),
    "onnx_asr": builds("rocm"),
    # With the ROCm provider its tensors go through PyTorch's GPU, and this PyTorch has none.
    "sentence_transformers": builds("migraphx"),
}


def on_gpu(library):
    offline = host("radeon", prepare=lambda: folder_for(library) and {"offline": True})
    return pytest.param(library, marks=[offline, ONE_BUILD.get(library, amd_builds)])


@pytest.fixture(autouse=True)
def _quick_imports(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # rembg's import compiles for a minute otherwise


def program(library, output):
    script = Path(__file__).parent / "programs" / PROGRAMS[library]
    return [sys.executable, script, folder_for(library), output]


@pytest.mark.parametrize("library", list(map(on_gpu, PROGRAMS)))
def test_its_sessions_are_on_the_gpu_under_the_limit(library, driver, tmp_path, monkeypatch):
    monkeypatch.setenv("ORTROCM_PROCESS_LIMIT", "700MiB")  # onnx-asr makes ten sessions
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    command = ["--", *program(library, tmp_path / "y")]
    if library in NEED_AS_CUDA:
        result = cli("run", "--require-gpu", *command)
        assert result.stderr.count("add --as-cuda") == 1, result.stderr
        assert driver.gpu.allocations == 0
        command.insert(0, "--as-cuda")

    result = cli("run", "--require-gpu", "--verbose", "--memory-limit", "700MiB", *command)
    assert result.returncode == 0, result.stderr
    assert set(re.findall(r"^ortrocm: .*: (\w+Provider)", result.stderr, re.MULTILINE)) == {AMD}
    assert 8 * MIB < driver.gpu.allocated_peak <= 700 * MIB

    result = cli("run", "--memory-limit", "4MiB", *command)
    assert "Out of memory on GPU 0" in result.stderr
    assert "limit: 4 MiB" in result.stderr


@builds("cpu")
@pytest.mark.parametrize("library", PROGRAMS)
def test_on_the_cpu_wheel_its_results_are_the_same(library, tmp_path):
    patched = cli("run", "--verbose", "--", *program(library, tmp_path / "ours"))
    assert patched.returncode == 0, patched.stderr
    assert f": {CPU}\n" in patched.stderr
    assert run(*program(library, tmp_path / "stock")).returncode == 0
    ours, stock = (np.load(tmp_path / f"{name}.npy") for name in ("ours", "stock"))
    np.testing.assert_array_equal(ours, stock)
    assert ours[0] == SPOKEN if library == "onnx_asr" else ours.std() > 0
