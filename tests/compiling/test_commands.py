"""`ortrocm compile`, `ortrocm cache`, and what `ortrocm bench` says of compiles."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from ortrocm.cli import bench_timing, main
from ortrocm.model import tiny_models
from tests.models import rows
from tests.support import builds, cli, host, python

from .support import (
    COMPILED,
    LOADED,
    cache_root,
    on_migraphx,
    saved,
    slow_compiles,
    start,
    stored,
    times,
    wait_for,
    warnings_in,
)


@pytest.fixture
def command(capsys):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        captured = capsys.readouterr()
        if "--json" in arguments:
            return json.loads(captured.out)
        return captured.err if status else captured.err + captured.out

    return run


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(times(2))
    return path


def shapes(*texts):
    return [f"--shape={text}" for text in texts]


@on_migraphx
@host("radeon")
def test_compile_fills_the_cache(command, path, tmp_path, driver, caplog):
    output = command("compile", path, *shapes("x=1x8", "x=4x8"))
    assert "[2/2] x=4x8 ...\n" in output
    assert "[2/2] x=4x8: compiled in" in output
    assert [start(path, 2, rows(count)) for count in (1, 4)] == [LOADED, LOADED]
    assert "[1/1] x=4x8: cached" in command("compile", path, *shapes("x=4x8"))

    report = command("compile", path, *shapes(*(f"x={n}x8" for n in range(1, 15))), "--json")
    assert [run["compiles"] for run in report["runs"]] == [0, 1, 1, 0, *[1] * 10]
    assert report["folder"] == str(cache_root())
    assert not warnings_in(caplog)

    command("compile", path, *shapes("x=4x8"), "--option", "migraphx_fp16_enable=1")
    assert driver.compiles == 15
    assert start(path, 2, options={"migraphx_fp16_enable": "1"}) == LOADED

    path.write_bytes(times(3, batch=4))
    assert "x=4x8: compiled in" in command("compile", path)
    assert start(path, 3) == LOADED

    pair = onnx.load_from_string(times(2))
    pair.graph.node[0].output[0] = "t"
    pair.graph.node.append(helper.make_node("Add", ["t", "z"], ["y"]))
    pair.graph.input.append(helper.make_tensor_value_info("z", TensorProto.FLOAT, ["batch", 8]))
    onnx.save(pair, path)
    for given in (("x=2x8", "z=2x8", "x=3x8", "z=3x8"), ("z=2x8", "z=3x8")):
        runs = command("compile", path, *shapes(*given), "--json")["runs"]
        assert [run["shapes"] for run in runs] == [{"x": [n, 8], "z": [n, 8]} for n in (2, 3)]
    uneven = shapes("x=1x8", "x=2x8", "x=3x8", "z=1x8", "z=2x8")
    assert "names 'z' 2 times" in command("compile", path, *uneven, status=2)


@on_migraphx
@host("radeon")
def test_compile_fails_if_it_does_not_fill_the_cache(command, path, tmp_path, driver, monkeypatch):
    assert "no model file" in command("compile", tmp_path / "none.onnx", status=2)
    assert "wants" in command("compile", path, *shapes("x=1x8", "x=1x9"), status=2)
    assert driver.compiles == 0
    driver.compile_error = 1
    assert "told to fail this compile" in command("compile", path, status=1)
    driver.compile_error = 0

    with slow_compiles(tmp_path):
        before = driver.compiles
        with subprocess.Popen([sys.executable, "-m", "ortrocm", "compile", path]) as process:
            wait_for(lambda: driver.compiles > before)
            process.send_signal(signal.SIGINT)
            assert process.wait(100) == -signal.SIGINT

    monkeypatch.setenv("ORTROCM_CACHE_DIR", str(path / "cache"))
    assert "has not been filled" in command("compile", path, status=1)
    monkeypatch.setenv("ORTROCM_CACHE_DIR", "off")
    assert "turned off" in command("compile", path, status=2)


@on_migraphx
@host("radeon")
def test_the_doctor_tries_the_compiler_and_not_the_cache(driver):
    start(tiny_models.square(), 1, {"x": np.eye(2, dtype=np.float32)})
    assert len(stored()) == 1
    python("from ortrocm.doctor.sessions import *; list(run_small_models())")
    assert (driver.loads, len(stored())) == (0, 1)


@builds("rocm")
@host("radeon")
def test_compile_says_that_the_rocm_provider_needs_none(command, path):
    assert "only MIGraphX compiles" in command("compile", path, status=1)
    assert not cache_root().exists()


@on_migraphx
@host("radeon")
def test_cache_lists_and_clears(command, path, tmp_path, monkeypatch):
    assert command("cache").startswith("0 programs")
    assert not cache_root().exists()
    odd = path.rename(tmp_path / "[bold]:smile: \x1b[2Jé.onnx")
    start(odd, 2, rows(3), {"migraphx_fp16_enable": "1"})
    (first,) = stored()
    os.utime(first, (0, 1_700_000_000))
    start(static := saved(times(3, batch=4)), 3)

    report = command("cache", "--json")
    new, old = report["entries"]
    assert (new["model"], new["shapes"]) == (str(static), {"x": [4, 8]})
    assert (old["model"], old["shapes"], old["precision"]) == (str(odd), {"x": [3, 8]}, "fp16")
    assert old["size"] == sum(file.stat().st_size for file in first.iterdir())
    assert old["last_used"].startswith("2023-11-1")
    assert report["size"] == new["size"] + old["size"]
    line = command("cache").splitlines()[2]
    for cell in ("/[bold]:smile: \\x1b[2Jé.onnx", "x=3x8", "gfx1030:xnack- fp16", "2023-11-1"):
        assert cell in line

    for record in ('{"shapes": 1}', '{"shapes": {"x": [1e999]}}', "[" * 100_000):
        (first / "entry.json").write_text(record)
        assert "(damaged)" in command("cache")
    assert [start(times(3), 3), start(times(3), 3)] == [COMPILED, LOADED]
    (others := first.with_name("notes.txt")).touch()
    assert command("cache", "clear").startswith("Removed 3 programs")
    assert stored() == [others]
    start(times(3), 3)
    assert len(command("cache", "--clear", "--json")["removed"]) == 1

    start(times(3), 3)
    moved = cache_root().rename(tmp_path / "moved")
    assert command("cache", "--folder", moved).splitlines()[-1].startswith("1 program,")
    assert "is not a folder" in command("cache", "--folder", tmp_path / "typo", status=2)
    moved.rename(cache_root())

    cache_root().chmod(0o777)
    assert "other users can write" in command("cache", status=1)
    monkeypatch.setenv("ORTROCM_CACHE_DIR", "off")
    assert "turned off" in command("cache")


@on_migraphx
@host("radeon")
def test_bench_reports_compiles_apart_from_runs(command, path, monkeypatch):
    monkeypatch.setattr(bench_timing, "_SECONDS", 0.01)
    cold = command("bench", path, "--json")["compile"]
    assert (cold["compiles"], cold["loads"], cold["load_seconds"]) == (1, 0, 0)
    assert cold["compile_seconds"] > 0
    assert "compile:    0 compiled in 0.00 s, 1 loaded from the cache" in command("bench", path)


@on_migraphx
@host("radeon")
def test_check_compiles_nothing(command, path, tmp_path, driver):
    (static := tmp_path / "static.onnx").write_bytes(times(2, batch=4))
    for model, arguments in ((static, []), (path, shapes("x=1x8"))):
        before = driver.compiles
        assert f"lacks {model} for x=" in command("compile", model, "--check", *arguments, status=1)
        assert driver.compiles == before
        command("compile", model, *arguments)
        before = driver.compiles
        assert "cached" in command("compile", model, "--check", *arguments)
    assert "x=3x8" in command("compile", path, "--check", *shapes("x=1x8", "x=3x8"), status=1)
    assert driver.compiles == before


@on_migraphx
@host("radeon")
def test_compile_prints_json_alone_and_fails_past_the_caches_limit(tmp_path, driver, monkeypatch):
    (path := tmp_path / "model.onnx").write_bytes(times(2, width=512))  # of 1 MiB
    driver.compiler_prints = 1
    assert json.loads(cli("compile", path, "--json").stdout)["runs"][0]["compiles"] == 1
    monkeypatch.setenv("ORTROCM_CACHE_LIMIT", "2.5MiB")
    result = cli("compile", path, *shapes("x=2x512", "x=3x512", "x=4x512"))
    assert (result.returncode, "Raise ORTROCM_CACHE_LIMIT" in result.stderr) == (1, True)
