"""`ortrocm doctor --model`."""

import os

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ortrocm.doctor import child
from ortrocm.doctor import model as model_check
from tests.doctor.consult import commands, doctor, only
from tests.models import chain, minilm, model
from tests.support import CPU, ROCM, builds, cli, host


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
@host("radeon")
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
    _, (finding,) = model_check.check(path)
    assert finding.cause.startswith(f"Running {path} with x=[1, 8] failed.")
    assert "it wrote: MIGraphX Error: the simulator was told to fail this compile" in finding.cause

    cause, fix = only(doctor(), "session")
    assert "it wrote: MIGraphX Error: the simulator was told to fail this compile" in cause
    assert "/libmigraphx_c.so.3" in cause
    assert "install" not in fix


@builds("rocm")
@host("radeon")
def test_the_gpu_is_not_blamed_for_inputs_that_the_doctor_made_up(tmp_path):
    def takes_only(length):
        shape = numpy_helper.from_array(np.array([1, length]), "shape")
        nodes = [
            helper.make_node("Relu", ["x"], ["a"]),
            helper.make_node("Reshape", ["a", "shape"], ["y"]),
        ]
        return saved(tmp_path, model(nodes, ["batch", "length"], [shape]))

    assert model_check.check(takes_only(224))[1] == []
    _, (finding,) = model_check.check(takes_only(7))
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
    nodes, (finding,) = model_check.check("model.onnx")
    assert (nodes, finding.severity) == (None, "error")
    assert "logged no nodes" in finding.cause
