"""`ortrocm.verify` and `ortrocm verify`."""

import json
import os
import pickle
import shlex
import sys

import numpy as np
import onnx
import pytest

import ortrocm
from ortrocm import cli
from tests.support import MIGRAPHX, amd_builds, builds, host
from tests.support import cli as in_new_process

from .support import graph_of, layers, node, noise, on_migraphx


@pytest.fixture
def saved(tmp_path):
    def save(model):
        (tmp_path / "a model.onnx").write_bytes(model)
        return str(tmp_path / "a model.onnx")

    return save


@amd_builds
@host("radeon")
def test_a_sound_model_is_the_same(driver, saved, capfd):
    result = ortrocm.verify(layers(), noise())
    assert (result.verdict, result.node, bool(result)) == ("same", None, True)
    assert result.outputs[0].name == "y"
    assert result.outputs[0].relative_error < 1e-5
    assert pickle.loads(pickle.dumps(result)) == result
    assert driver.gpu.allocations

    assert ortrocm.verify(layers(), {"x": np.ones((2, 8), np.float32)}).verdict == "cannot judge"
    assert cli.main(["verify", saved(layers()), "--shape", "x=3x8"]) == 0
    printed = capfd.readouterr().out
    assert "x=3x8 (made up)" in printed
    assert printed.endswith("verdict: same\n")


@on_migraphx
@host("radeon", env={"ORTROCM_CACHE_DIR": "off"})
def test_the_first_node_at_fault_is_found_in_few_compiles(driver):
    driver.faulty_operator = b"Sinh"
    for fault in ("wrong_answers", "compile_error", "run_error"):
        for rows in ("n", 4):  # With fixed shapes, the compile is in the session's creation.
            setattr(driver, fault, 50)
            before = driver.compiles
            result = ortrocm.verify(layers(32, sinh_at=20, rows=rows), noise())
            assert (result.verdict, bool(result)) == ("different", False)
            assert (result.node.index, result.node.name) == (20, "the sinh")
            assert bool(result.outputs) == (fault == "wrong_answers")
            assert fault == "wrong_answers" or "told to fail" in result.reason
            assert driver.compiles - before <= 6
            setattr(driver, fault, 0)


@on_migraphx
@host("radeon")
def test_tolerances_and_precision(driver):
    driver.wrong_answers = 1
    assert ortrocm.verify(layers(), noise())
    assert ortrocm.verify(layers(), noise(), rtol=0.02, atol=0.02)
    assert "32 of 32 elements" in ortrocm.verify(layers(), noise(), atol=1e-3).reason
    driver.wrong_answers = 10
    assert not ortrocm.verify(layers(), noise())
    assert ortrocm.verify(layers(), noise(), providers=[(MIGRAPHX, {"migraphx_fp16_enable": 1})])


@builds("plugin")  # It leaves the ArgMax to the CPU, and the stand-in MIGraphX computes the rest.
@host("radeon")
def test_a_fault_is_seen_behind_a_discontinuous_operator(driver):
    model = layers(8, sinh_at=3, then=[node("ArgMax", ["t"], ["y"], axis=1)])
    driver.wrong_answers, driver.faulty_operator = 200, b"Sinh"
    result = ortrocm.verify(model, noise(rows=64))
    assert (result.outputs[0].verdict, result.verdict) == ("cannot judge", "different")
    assert result.node.name == "the sinh"

    driver.wrong_answers = 1  # This is within the rule, but flips the Floor here and there.
    model = layers(8, sinh_at=3, then=[node("Floor", ["t"], ["y"])])
    result = ortrocm.verify(model, noise(rows=64))
    assert (result.outputs[0].verdict, result.verdict) == ("cannot judge", "same")


@on_migraphx
@host("radeon")
def test_the_saved_case_fails_alone_and_json_is_alone_on_stdout(driver, saved, tmp_path):
    driver.wrong_answers, driver.faulty_operator, driver.compiler_prints = 50, b"Sinh", 1
    np.savez(tmp_path / "in.npz", **noise())
    folder = tmp_path / "the case"
    arguments = "--inputs", tmp_path / "in.npz", "--save-case", folder, "--json"
    result = in_new_process("verify", saved(layers(8, sinh_at=5)), *arguments)
    report = json.loads(result.stdout)
    assert (result.returncode, report["verdict"], report["case"]) == (1, "different", str(folder))
    assert (report["node"]["op_type"], report["shapes"]) == ("Sinh", {"x": [4, 8]})
    assert "may hold the model's weights" in result.stderr

    case = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(case)
    assert ([each.op_type for each in case.graph.node], case.graph.initializer) == (["Sinh"], [])
    repeat = shlex.split(result.stderr.splitlines()[-1])[1:]
    assert cli.main(repeat) == 1
    driver.wrong_answers = 0
    assert cli.main(repeat) == 0


@builds("migraphx")
@host("radeon")
def test_a_terminal_gets_a_progress_bar_and_names_stay_text(driver, saved):
    driver.wrong_answers = 50
    model = graph_of([node("Sinh", ["x"], ["[red]\x1b[2J"])], noise(), ["[red]\x1b[2J"])
    terminal = {**os.environ, "TERM": "xterm", "FORCE_COLOR": "1"}
    result = in_new_process("verify", saved(model), env=terminal)
    assert "of at most" in result.stderr
    assert "[red]\\x1b[2J" in result.stdout
    assert "\x1b" not in result.stdout


@builds("migraphx")
@host("radeon")
def test_without_onnx_the_outputs_are_still_compared(driver, monkeypatch, tmp_path):
    model, driver.wrong_answers = layers(), 50
    monkeypatch.setitem(sys.modules, "onnx", None)
    result = ortrocm.verify(model)
    assert (result.verdict, result.node) == ("different", None)
    assert "pip install onnx" in result.reason
    with pytest.raises(ortrocm.OrtRocmError, match="pip install onnx"):
        ortrocm.verify(model, save_case=tmp_path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({}, "The input 'x' is missing. It is float32[n, 8]."),
        ({"z": np.zeros(1)}, "The model has no input 'z'. Its inputs are 'x'."),
        ({"x": np.zeros((2, 7), "f")}, "is float32[2, 7], but the model wants float32[n, 8]"),
        ({"x": np.zeros(8, "f")}, "is float32[8], but"),
        ({"x": np.zeros((2, 8))}, "is float64[2, 8], but"),
        ({"x": np.array([{}])}, "holds pickled objects"),
        (pickle.dumps(noise()), "is not a sound .npz file"),
        (None, "No such file"),
    ],
    ids=range(8),
)
def test_bad_inputs_get_a_clear_error(arrays, message, saved, tmp_path, capsys):
    path = tmp_path / "in.npz"
    if isinstance(arrays, dict):
        np.savez(path, **arrays)
    elif arrays:
        path.write_bytes(arrays)
    assert cli.main(["verify", saved(layers()), "--inputs", str(path)]) == 2
    assert message in capsys.readouterr().err


def test_other_mistakes_are_refused_before_any_compile(saved, tmp_path):
    (tmp_path / "model.onnx").touch()
    for keywords, message in [
        ({"rtol": -1}, "rtol must be a number from 0 up"),
        ({"atol": float("nan")}, "atol must be"),
        ({"save_case": tmp_path}, "exists. Save the case somewhere else"),
        ({"save_case": tmp_path / "model.onnx" / "case"}, "is no writable folder"),
        ({"feed": noise(), "shapes": {"x": (1, 8)}}, "not both"),
    ]:
        with pytest.raises(ValueError, match=message):
            ortrocm.verify(layers(), **keywords)
    with pytest.raises(ValueError, match="There is no model in"):
        ortrocm.verify(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="cannot be read as ONNX"):
        ortrocm.verify(saved(b"not a model"))


def test_a_feed_that_the_cpu_refuses_cannot_be_judged():
    feed = {"x": np.array([9])}
    model = graph_of([node("Gather", ["table", "x"], ["y"])], feed, table=np.zeros(3, "f"))
    result = ortrocm.verify(model, feed)
    assert (result.verdict, result.outputs) == ("cannot judge", ())
    assert "out of data bounds" in result.reason


@builds("cpu")
def test_the_cpu_is_never_compared_with_itself():
    with pytest.raises(ortrocm.ProviderError):
        ortrocm.verify(layers())
