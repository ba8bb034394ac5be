"""`ortrocm doctor --model`."""

import os
import time

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from ortrocm.doctor import cache, child
from ortrocm.doctor import model as model_check
from tests.compiling.support import cache_root, slow_compiles
from tests.doctor.consult import commands, doctor, only
from tests.models import chain, minilm, model
from tests.support import CPU, ROCM, builds, cli, host

# The simulated GPU runs none of the ROCm provider's own kernels, so their answers are wrong.
UNCHECKED = {"ORTROCM_VERIFY": "0"}


def in_a_row(*operators, shape=(4, 4)):
    names = ["x", *(f"t{step}" for step in range(1, len(operators))), "y"]
    nodes = [
        helper.make_node(operator, [names[step]] * (1 + (operator == "MatMul")), [names[step + 1]])
        for step, operator in enumerate(operators)
    ]
    return model(nodes, shape)


def saved(folder, content):
    (folder / "model.onnx").write_bytes(content)
    return str(folder / "model.onnx")


@builds("rocm")
@host("radeon")
def test_nodes_per_provider(tmp_path):
    report = doctor("--model", saved(tmp_path, in_a_row("Det", shape=None)))
    assert report["nodes"] == {CPU: 1}
    first, second = only(report, "model")[0].splitlines()
    assert "1 of the model's 1 nodes run on the CPU" in first
    assert second.startswith("It has no kernels for Det,")
    cause, fix = only(doctor("--model", saved(tmp_path, b"not a model")), "model")
    assert cause.startswith("Loading")
    assert "export the model again" in fix
    assert "no model file" in cli("doctor", "--model", "missing.onnx").stderr


@builds("rocm")
@host("radeon", env=UNCHECKED)
def test_a_model_that_is_mostly_or_hardly_on_the_cpu(tmp_path):
    path = saved(tmp_path, in_a_row("Relu", *["Hardmax"] * 4))
    assert "run on the CPU: Hardmax (4)" in only(doctor("--model", path), "model", "warning")[0]
    quantised = [
        helper.make_node("Relu", ["x"], ["a"]),
        helper.make_node("Cast", ["a"], ["b"], to=TensorProto.UINT8),
        helper.make_node("MatMulInteger", ["b", "b"], ["c"]),
        helper.make_node("Cast", ["c"], ["y"], to=TensorProto.FLOAT),
    ]
    path = saved(tmp_path, model(quantised, [8, 8]))
    assert "MatMulInteger" in only(doctor("--model", path), "model", "warning")[0]
    nodes, verdict = cli("doctor", "--model", minilm()).stdout.splitlines()
    assert f" on {CPU}, " in nodes
    assert nodes.endswith(f" on {ROCM}")
    assert verdict.startswith("OK")


@builds("migraphx")
@host("radeon")
def test_it_names_the_operator_for_which_migraphx_refuses_a_whole_graph(tmp_path, monkeypatch):
    saved(tmp_path, in_a_row("MatMul", *["Hardmax"] * 11, "MatMul"))
    monkeypatch.chdir(tmp_path)
    cause, _ = only(doctor("--model", "model.onnx"), "model")
    assert "13 of the model's 13 nodes run on the CPU: Hardmax (11), MatMul (2)" in cause
    assert "MIGraphX refuses Hardmax (11). " in cause
    assert os.listdir() == ["model.onnx"]


@builds("migraphx")
@host("radeon")
def test_a_model_with_an_open_axis_is_run_and_the_compilers_reason_is_quoted(tmp_path, driver):
    path = saved(tmp_path, chain())
    before = driver.compiles
    assert doctor("--model", path)["findings"] == []
    assert driver.compiles - before == 3  # two small models, and this one

    driver.compile_error = 1
    _, _, (finding,) = model_check.check(path)
    assert finding.cause.startswith(f"Running {path} with x=[1, 8] failed.")
    assert "migraphx_program_compile: Error: the simulator was told to fail" in finding.cause

    cause, fix = only(doctor(), "session")
    assert "migraphx_program_compile: Error: the simulator was told to fail" in cause
    assert "/libmigraphx_c.so.3" in cause
    assert "install" not in fix


@builds("rocm")
@host("radeon", env=UNCHECKED)
def test_the_gpu_is_not_blamed_for_inputs_that_the_doctor_made_up(tmp_path):
    def takes_only(length):
        shape = numpy_helper.from_array(np.array([1, length]), "shape")
        nodes = [
            helper.make_node("Relu", ["x"], ["a"]),
            helper.make_node("Reshape", ["a", "shape"], ["y"]),
        ]
        return saved(tmp_path, model(nodes, ["batch", "length"], [shape]))

    assert model_check.check(takes_only(224)).findings == []
    _, _, (finding,) = model_check.check(takes_only(7))
    assert "fails on the CPU too" in finding.cause
    assert commands(finding.fix) == [f"ortrocm bench {tmp_path}/model.onnx --shape x=1x64"]


@builds("rocm")
@host("radeon")
def test_a_model_that_is_over_the_limit(tmp_path):
    path, limit = saved(tmp_path, chain(256, 1, 2**17)), {"ORTROCM_MEMORY_LIMIT": "200MiB"}
    cause, fix = only(doctor("--model", path, **limit), "model")
    assert "Out of memory" in cause
    assert commands(fix) == ["unset ORTROCM_MEMORY_LIMIT"]


def test_a_log_without_placements_does_not_pass(monkeypatch):
    monkeypatch.setattr(child, "call", lambda *_, **__: child.Result("another release's words"))
    nodes, _, (finding,) = model_check.check("model.onnx")
    assert (nodes, finding.severity) == (None, "error")
    assert "logged no nodes" in finding.cause


@pytest.mark.parametrize("heading", ["migraphx_parse_onnx_buffer: Error", "MIGraphX Error"])
def test_a_crash_after_migraphxs_own_error_is_put_down_to_migraphx(heading, monkeypatch):
    crash = child.Result(f"{heading}: no such operator\n", death="was killed by SIGSEGV")
    monkeypatch.setattr(child, "call", lambda *_, **__: crash)
    (finding,) = model_check.check("model.onnx").findings
    assert "MIGraphX compiles small models here, but not this one" in finding.cause


@builds("migraphx", "plugin")
@host("radeon")
def test_an_answer_of_nan_fails_and_its_node_is_named(tmp_path, driver):
    path = saved(tmp_path, in_a_row("MatMul", "Relu", "Sinh", "MatMul", "Relu", "MatMul"))
    driver.faulty_operator, driver.nan_answers = b"Sinh", 1
    result = cli("doctor", "--model", path)
    assert result.returncode == 1
    assert "NaN" in result.stdout
    assert "The first node at fault is Sinh (node 2, which gives t3)." in result.stdout
    assert "moves to the CPU" in result.stdout
    assert f"ortrocm verify {path} --shape x=4x4 --save-case" in result.stdout
    assert result.stdout.splitlines()[-1] == "Not OK: this model does not work on the GPU."
    assert not cache_root().exists()

    driver.nan_answers = 0
    assert "Answers: same" in cli("doctor", "--model", path).stdout


def with_a_loop(shape):
    def value(name, kind=TensorProto.FLOAT, shape=shape):
        return helper.make_tensor_value_info(name, kind, shape)

    steps = [helper.make_node("Identity", ["go"], ["on"]), helper.make_node("Sinh", ["a"], ["b"])]
    flags = [value(name, TensorProto.BOOL, []) for name in ("go", "on")]
    inputs = [value("turn", TensorProto.INT64, []), flags[0], value("a")]
    body = helper.make_graph(steps, "body", inputs, [flags[1], value("b")])
    nodes = [
        helper.make_node("MatMul", ["x", "x"], ["t1"]),
        helper.make_node("Loop", ["turns", "always", "t1"], ["t2"], name="repeat", body=body),
        helper.make_node("MatMul", ["t2", "t2"], ["y"]),
    ]
    constants = {"turns": np.array(1), "always": np.array(True)}
    return model(nodes, shape, [numpy_helper.from_array(v, k) for k, v in constants.items()])


@builds("migraphx")
@host("radeon")
def test_a_loop_that_migraphx_refuses_is_named_as_the_model_names_it(tmp_path):
    cause, fix = only(doctor("--model", saved(tmp_path, with_a_loop([2, 2]))), "model")
    assert "The first node at fault is Loop 'repeat' (node 1," in cause
    assert "moves to the CPU" in cause
    assert "Fallback is turned off" not in cause
    assert 'device="cpu"' in fix


@builds("migraphx", "plugin")
@host("radeon")
def test_a_failed_compile_in_the_first_run_names_the_node(tmp_path, driver):
    path = saved(tmp_path, in_a_row("Relu", "MatMul", "Sinh", "Relu", shape=("n", "n")))
    driver.faulty_operator, driver.compile_error = b"Sinh", 1
    nodes, _, (finding,) = model_check.check(path)
    assert CPU not in nodes  # though the session has asked the CPU whose fault it is
    assert "the simulator was told to fail this compile" in finding.cause
    assert "The first node at fault is Sinh (node 2," in finding.cause


@builds("migraphx")
@host("radeon")
def test_a_model_that_hangs_the_gpu_is_run_once(tmp_path, driver):
    driver.gpu_hang = 1
    _, _, (finding,) = model_check.check(saved(tmp_path, chain()))
    assert (driver.gpu.gemms, "The GPU hung" in finding.cause) == (1, True)


@builds("migraphx")
@host("radeon")
def test_a_cache_folder_that_cannot_be_used_is_named(tmp_path):
    folder = tmp_path / "locked"
    folder.mkdir(0o500)
    path, named = saved(tmp_path, chain()), {"ORTROCM_CACHE_DIR": f"{folder}/programs"}
    cause, fix = only(doctor("--model", path, **named), "cache", "warning")
    assert f"{folder}/programs cannot be used" in cause
    assert "ORTROCM_CACHE_DIR" in fix


@host("radeon")
def test_each_way_in_which_the_cache_folder_fails(monkeypatch):
    assert (cache.check(), cache_root().exists()) == ([], False)
    (cache_root() / "migraphx-v1").mkdir(0o700, parents=True)
    assert cache.check() == []
    (cache_root() / "migraphx-v1").chmod(0o500)
    assert "cannot be written" in cache.check()[0].cause
    cache_root().chmod(0o777)
    assert "other users can write" in cache.check()[0].cause
    monkeypatch.setenv("ORTROCM_CACHE_DIR", __file__)
    assert "Not a directory" in cache.check()[0].cause
    monkeypatch.setenv("ORTROCM_CACHE_DIR", "off")
    assert cache.check() == []


@builds("migraphx")
@host("radeon")
def test_a_long_compile_is_waited_for_and_shown(tmp_path, monkeypatch):
    shown = []

    def five_minutes_pass(activity):
        if "compiling" in activity and gate.exists():
            shown.append(activity)
            if len(shown) == 5:
                gate.unlink()

    monkeypatch.setattr(child, "monotonic", lambda: time.monotonic() + 300 * len(shown))
    with slow_compiles(tmp_path) as gate:
        _, _, findings = model_check.check(saved(tmp_path, chain()), five_minutes_pass)
    assert (findings, shown) == ([], ["MIGraphX is compiling the model"] * 5)


@builds("rocm")
@host("radeon")
def test_a_wrong_answer_of_the_rocm_provider_is_said_to_go_unchecked(tmp_path, driver, monkeypatch):
    driver.skip_arithmetic = 1
    monkeypatch.delenv("ORTROCM_VERIFY")  # which that switch sets
    _, answers, (finding,) = model_check.check(saved(tmp_path, chain()))
    assert answers.verdict == "different"
    assert "unless it has verify=True" in finding.cause
