"""Real libraries, unchanged, under `ortrocm run`."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from ortrocm.sizes import MIB
from tests.models import downloaded, minilm
from tests.support import builds, cli, host, run

VOICE = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
TOKENIZER = ("config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
PROGRAMS = {"fastembed": "embed.py", "rapidocr": "read.py", "piper": "speak.py"}


def files(library):
    if library == "fastembed":
        return [minilm(), *(downloaded("Xenova/all-MiniLM-L6-v2", name) for name in TOKENIZER)]
    voice = (downloaded(VOICE[0], VOICE[1] + ending) for ending in ("", ".json"))
    return list(voice) if library == "piper" else []


def offline(library):
    """The models are fetched first, so that the library itself needs no network."""

    def prepare():
        if not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
        files(library)
        return {"offline": True}

    return host("radeon", prepare=prepare)


each_library = pytest.mark.parametrize(
    "library", [pytest.param(library, marks=offline(library)) for library in PROGRAMS]
)


@pytest.fixture
def program(library, tmp_path):
    copies = [shutil.copy(path, tmp_path) for path in files(library)]
    script = Path(__file__).parent / "programs" / PROGRAMS[library]

    def command(where, output):
        # A voice's shapes depend on what its kernels compute, so on the simulator it only loads.
        text = "The train is late." if where == "cpu" else ""
        arguments = {"fastembed": [tmp_path], "rapidocr": [], "piper": [*copies[:1], text]}
        return [sys.executable, script, where, *arguments[library], tmp_path / output]

    return command


@builds("rocm")
@each_library
def test_its_sessions_are_on_the_gpu_under_the_limit(library, program, driver):
    driver.skip_arithmetic = 1
    options = ["--require-gpu", *["--as-cuda"] * (library != "piper"), "--", *program("cuda", "y")]
    result = cli("run", "--memory-limit", "700MiB", *options)
    assert result.returncode == 0, result.stderr
    assert driver.bytes_to_device > 8 * MIB  # weights
    assert 20 * MIB < driver.gpu.allocated_peak < 700 * MIB

    driver.handle_workspace = 0
    result = cli("run", "--memory-limit", "4MiB", *options)
    assert "Out of memory on GPU 0" in result.stderr
    assert "limit: 4 MiB" in result.stderr


@builds("cpu")
@each_library
def test_on_the_cpu_wheel_its_results_are_the_same(library, program, tmp_path):
    noted = {**os.environ, "PYTHONVERBOSE": "1"}
    patched = cli("run", "--as-cuda", "--", *program("cpu", "ours"), env=noted)
    assert (patched.returncode, run(*program("cpu", "stock")).returncode) == (0, 0)
    assert "ortrocm.session.inference_session" in patched.stderr
    ours, stock = (np.load(tmp_path / f"{name}.npy") for name in ("ours", "stock"))
    np.testing.assert_array_equal(ours, stock)
    assert "PLATFORM" in ours[0] if library == "rapidocr" else ours.std() > 0
