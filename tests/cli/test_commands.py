import argparse
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import ortrocm
from ortrocm.cli import devices, main
from ortrocm.cli.shapes import parse_shape
from ortrocm.providers import precision
from ortrocm.sizes import GIB, MIB
from tests.models import chain, minilm, rows
from tests.support import AMD, CPU, amd_builds, builds, card_file, cli, host, run


def report(*arguments):
    result = cli(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@host("four_shuffled", env={"HIP_VISIBLE_DEVICES": "2,0,3"})
def test_devices(driver):
    driver.occupy(2, compute=4 * GIB, graphics=4 * GIB)
    card_file("mem_info_vram_used", 3).unlink()
    found = report("devices")
    assert [gpu["memory"] and gpu["memory"]["free"] for gpu in found["devices"]] == [
        8 * GIB
    ] * 2 + [None]
    assert [gpu["pci_address"] for gpu in found["hidden"]] == ["0000:03:00.0"]
    table = cli("devices").stdout
    assert "0000:83:00.0  █████░░░░░  8 GiB  16 GiB" in table
    assert "0000:03:00.0: hidden by HIP_VISIBLE_DEVICES='2,0,3'" in table
    assert "Cannot read the memory of GPU 2" in table
    assert driver.starts == 0


@host("no_gpu")
def test_devices_with_no_gpu():
    result = cli("devices")
    assert (result.returncode, result.stdout.splitlines()[0]) == (0, "No usable AMD GPU.")


@host("radeon")
def test_watch_follows_memory_until_interrupted(driver):
    command = [sys.executable, "-m", "ortrocm", "devices", "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watcher:
        used = (json.loads(line)["devices"][0]["memory"]["used"] for line in watcher.stdout)
        assert next(used) == 0
        driver.occupy(compute=GIB)
        assert GIB in used
        watcher.send_signal(signal.SIGINT)
        assert (watcher.wait(), watcher.stderr.read()) == (130, b"")


@builds("rocm")
@host("two_radeons")
def test_bench_checks_its_built_in_model(driver):
    found = report("bench", "--device", "1", "--memory-limit", "1GiB", "--shape", "x=4x256")
    assert (found["plan"]["provider"], found["plan"]["limit"]) == (AMD, GIB)
    assert found["answer_checked"]
    assert [gpu.gemms for gpu in driver.gpus[:2]] == [0, found["runs"] + 1]
    assert found["latency_ms"]["p50"] <= found["latency_ms"]["p99"]
    driver.skip_arithmetic = 1
    result = cli("bench")
    assert result.returncode == 1
    assert "away from numpy's" in result.stderr


@builds("rocm")
@host("radeon")
def test_bench_compares_allocators_on_several_threads(driver):
    driver.gpu.gemm_us = 2000
    found = report("bench", "--threads", "3", "--shape", "x=4x256")
    assert (found["threads"], found["runs"]) == (3, driver.gpu.gemms - 1)
    # Each run that overlaps another makes library handles of its own.
    assert found["memory"]["peak"] > 2 * 4 * driver.handle_workspace
    text = cli("bench", "--threads", "2", "--allocator", "onnxruntime").stdout
    assert "allocator: onnxruntime" in text
    assert "runs on 2 threads" in text


@amd_builds
@host("radeon")
def test_bench_suggests_a_limit_that_works(driver, tmp_path):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    (tmp_path / "model.onnx").write_bytes(chain(256, 3))
    arguments = ("bench", str(tmp_path / "model.onnx"), "--shape", "x=20000x256")
    memory = report(*arguments)["memory"]
    assert memory["peak"] == driver.gpu.allocated_peak
    limit = f"{memory['suggested_limit'] // MIB}MiB"
    assert f'memory_limit="{limit}"' in cli(*arguments, "--memory-limit", limit).stdout
    assert "Out of memory" in cli(*arguments, "--memory-limit", "30MiB").stderr


@amd_builds
@host("radeon")
def test_bench_times_each_shape_and_its_limit_serves_them_all(driver, monkeypatch, tmp_path):
    driver.compiler_prints = 1
    shapes = ("--shape", "x=4096x256", "--shape", "x=2x256")
    (path := tmp_path / "model.onnx").write_bytes(chain(256))
    found = report("bench", path, *shapes)
    large, small = found["timings"]
    assert (large["shapes"], small["shapes"]) == ({"x": [4096, 256]}, {"x": [2, 256]})
    assert large["runs"] + small["runs"] < driver.gpu.gemms
    assert found["latency_ms"] == small["latency_ms"] != large["latency_ms"]
    assert found["memory"]["peak"] >= driver.handle_workspace + 8 * MIB

    monkeypatch.setattr("ortrocm.loading.unloading.TRIM_AFTER", 3600)  # A stall would cost loads.
    limit = found["memory"]["suggested_limit"]

    def serve(session):
        for feed in 3 * [rows(2, 256), rows(4096, 256)]:
            np.testing.assert_array_equal(session.run(None, feed)[0], feed["x"])
        return driver.compiles, driver.loads

    for pad in (None, False):
        with ortrocm.InferenceSession(path, memory_limit=limit, pad=pad) as session:
            steady = serve(session)
            assert serve(session) == steady
            assert session.plan.provider == AMD


@builds("migraphx", "plugin")
@host("radeon")
def test_bench_passes_options_on_and_the_plan_shows_the_precision(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(chain())
    shapes = ("--shape", "x=1x8", "--shape", "x=2x8")
    text = cli("bench", path, "--option", "migraphx_fp16_enable=1", *shapes).stdout
    assert "  precision: fp16\n" in text
    assert text.count("latency:") == 2
    assert {entry["precision"] for entry in report("cache")["entries"]} == {"fp16"}
    result = cli("bench", "--option", "migraphx_fp61_enable=1")
    assert (result.returncode, "Did you mean" in result.stderr) == (2, True)


@builds("migraphx")
@host("radeon")
def test_bench_does_not_pass_the_cpus_answers_off_as_the_gpus(driver, tmp_path):
    driver.wrong_answers = 50
    assert "away from numpy's" in cli("bench").stderr
    (path := tmp_path / "model.onnx").write_bytes(chain())
    text = cli("bench", path).stdout
    assert "the CPU's was given" in text or "answers wrongly" in text


@pytest.mark.parametrize(
    ("options", "variables", "shown"),
    [
        ({}, {}, "the model's own"),
        ({"migraphx_fp16_enable": "0"}, {}, "the model's own"),
        ({"fp8_enable": "1", "migraphx_bf16_enable": "1"}, {}, "fp8 and bf16"),
        ({}, {"ORT_MIGRAPHX_FP16_ENABLE": "1"}, "fp16"),
        ({"migraphx_fp16_enable": "1"}, {"ORT_MIGRAPHX_FP16_ENABLE": "0"}, "the model's own"),
    ],
)
def test_the_precision_follows_the_variables_before_the_options(
    options, variables, shown, monkeypatch
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert precision.describe(options) == shown


@builds("rocm", "cpu")
@host("no_gpu")
def test_bench_without_a_gpu_runs_on_the_cpu_and_says_why():
    result = cli("bench", minilm(), "--shape", "input_ids=2x8", "--json")
    found = json.loads(result.stdout)
    assert (found["plan"]["provider"], found["shapes"]["attention_mask"]) == (CPU, [2, 8])
    assert "ortrocm: Running on the CPU: " in result.stderr


@builds("cpu")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.onnx"], "no model file"),
        ([__file__], "cannot run this model"),
        (["--memory-limit", "80"], "under 1 MiB"),
        (["--shape", "x"], "like input_ids=1x128"),
        (["--shape", "x=99999999999x256"], "93.13 TiB"),
        (["--threads", "0"], "not a number from 1 to 256"),
        (["--threads", "2", "--all-gpus"], "leave --threads out"),
        (["--allocator", "arena"], "names no allocator"),
        (["--option", "fp16"], "is not like migraphx_fp16_enable=1"),
        (["--device", "cpu", "--option", "a=1"], "--option is for a GPU's provider"),
        (["--shape", "z=1"], "the inputs are x"),
        (["--shape", "x=1x2"], "the model wants ['batch', 256]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bench_with_bad_input(arguments, message):
    result = cli("bench", *arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        *("x=32x8", "x=[32, 8]", "x = (32, 8)", "x:32x8", "x=32,8", "x=32 8", "'x=32*8'"),
        *("x=torch.Size([32, 8])", "x=32\N{MULTIPLICATION SIGN}8", 'x="32 X 8"\r\n'),
    ],
)
def test_shapes_as_people_write_them(text):
    assert parse_shape(text) == ("x", [32, 8])


def test_odd_shapes():
    assert parse_shape("input:0=(1_024,)") == ("input:0", [1024])
    assert parse_shape("scale=[]") == ("scale", [])
    refused = {"x=-1x8": "'-1'", "x=[batch, 8]": "'batch'", "1x8": "no input", "x=0": "above 0"}
    refused |= dict.fromkeys(("x=1x8,y=2", "x:1x8,y:2x8"), "several inputs")
    for text, cause in refused.items():
        with pytest.raises(argparse.ArgumentTypeError, match=cause):
            parse_shape(text)


@host("radeon")
def test_commands_end_well_on_any_output():
    def in_shell(arguments, **variables):
        command = f'"$0" -m ortrocm {arguments}'
        return run("sh", "-c", command, sys.executable, env={**os.environ, **variables})

    result = in_shell("devices", PYTHONIOENCODING="ascii", ORTROCM_MEM_LIMIT="1GiB")
    assert (result.returncode, "16 GiB  16 GiB" in result.stdout) == (0, True)
    assert result.stderr.endswith("Did you mean ORTROCM_MEMORY_LIMIT?\n")
    for arguments in ("devices > /dev/full", "devices --json > /dev/full", "--help > /dev/full"):
        result = in_shell(arguments)
        assert (result.returncode, result.stderr) == (1, "ortrocm: No space left on device.\n")
    result = in_shell("devices --json >&-")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("error", "line"),
    [
        (FileNotFoundError(2, "No usable temporary directory found in []"), "Set TMPDIR"),
        (PermissionError(13, "Permission denied", "model.onnx"), "'model.onnx': Permission denied"),
        (MemoryError("Unable to allocate 9 GiB"), "out of memory. Unable to allocate 9 GiB"),
        (KeyError("x"), "KeyError: 'x'. PYTHONDEVMODE=1 shows the traceback"),
        (ValueError("a\x1b[2J:smile:[b]"), "a\\x1b[2J:smile:[b]"),
    ],
)
def test_any_failure_is_one_line_of_plain_text(error, line, monkeypatch, capsys):
    def fail(arguments):
        raise error

    monkeypatch.setattr(devices, "execute", fail)
    assert main(["devices"]) == (2 if isinstance(error, ValueError) else 1)
    [said] = capsys.readouterr().err.splitlines()
    assert line in said


@builds("cpu")
def test_bench_keeps_a_models_name_as_text(tmp_path):
    path = tmp_path / "\x1b[31m:smile:.onnx"
    path.write_bytes(chain())
    result = cli("bench", path, "--shape", "x=[32, 8]")
    assert "\x1b" not in result.stdout + result.stderr
    assert "\\x1b[31m:smile:" in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
