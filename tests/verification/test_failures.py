"""What a session does when MIGraphX fails to compile or to run."""

import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import ortrocm
from ortrocm import CpuFallbackWarning, InferenceSession, OutOfMemoryError, ProviderError
from ortrocm.loading.failed_step import Step
from ortrocm.verification.failure import migraphx_failure
from tests import models
from tests.models import chain, mebibytes
from tests.simulator import parts
from tests.support import CPU, MIGRAPHX, builds, host

from .support import graph_of, is_right, layers, node, noise, on_migraphx

# With fixed shapes, the compile is in the session's creation.
FAILURES = [("compile", "n"), ("compile", 4), ("run", "n")]


def failing(driver):
    """Yields each kind of failure's action and model, while the stand-in is set to fail so."""
    for action, rows in FAILURES:
        setattr(driver, f"{action}_error", 1)
        yield action, layers(rows=rows)
        setattr(driver, f"{action}_error", 0)


@on_migraphx
@host("radeon")
@pytest.mark.parametrize("old_heading", [False, True])
def test_the_session_moves_with_migraphxs_own_reason(old_heading, driver, capfd):
    driver.old_heading = old_heading
    for action, model in failing(driver):
        with pytest.warns(CpuFallbackWarning) as caught:  # noqa: PT031
            session = InferenceSession(model)
            assert all(is_right(session, model, noise(seed)) for seed in range(2))
        (message,) = (str(warning.message) for warning in caught)
        said = f"the simulator was told to fail this {action}"
        assert f'MIGraphX cannot {action} this model: "{said}"' in message
        assert "ortrocm verify MODEL.onnx" in message
        assert said in str(session.plan)
        assert f"Error: {said}\n" in capfd.readouterr().err
        assert (session.get_providers(), driver.gpu.allocated) == ([CPU], 0)


@builds("migraphx")
@host("radeon")
def test_a_provider_that_breaks_the_model_before_migraphx_sees_it():
    """It fuses the Loop's body into a node that ONNX Runtime then does not know."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [4, 8]) for name in "ab")
    body = helper.make_graph([node("Relu", ["a"], ["b"])], "body", [x], [y])
    nodes = [
        node("SequenceConstruct", ["x"], ["list"]),
        node("SequenceMap", ["list"], ["mapped"], body=body),
        node("ConcatFromSequence", ["mapped"], ["y"], axis=0),
    ]
    model = graph_of(nodes, noise())
    with pytest.warns(CpuFallbackWarning, match="is not a registered function"):
        assert is_right(InferenceSession(model), model, noise())
    with pytest.raises(Exception, match="is not a registered function"):  # As on stock.
        InferenceSession(model, providers=[MIGRAPHX])


@on_migraphx
@host("radeon")
def test_a_session_that_must_stay_raises(driver):
    forbidding = onnxruntime.SessionOptions()
    forbidding.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for _, model in failing(driver):
        for keywords, message in [
            ({"require_gpu": True}, "require_gpu is set"),
            ({"enable_fallback": False}, "Fallback is turned off"),
            ({"sess_options": forbidding}, "disable_cpu_ep_fallback is set"),
        ]:
            with pytest.raises(ProviderError, match=f"{message}, but .*told to fail") as caught:
                InferenceSession(model, **keywords).run(None, noise())
            assert "Failed to call function" in str(caught.value.__cause__)

    driver.wrong_answers = 50
    session = InferenceSession(model := layers())
    session.disable_fallback()
    assert all(is_right(session, model, noise(seed)) for seed in range(2))
    for seed in (2, 3):
        with pytest.raises(ProviderError, match="answers wrongly"):
            session.run(None, noise(seed))
    session.enable_fallback()
    with pytest.warns(CpuFallbackWarning):
        assert is_right(session, model, noise(4))


@on_migraphx
@host("radeon")
def test_a_bad_request_never_moves_it(driver):
    # Only a compile shows that the widths do not match.
    model = helper.make_model(
        helper.make_graph(
            [node("MatMul", ["x", "z"], ["y"])],
            "test",
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 2) for name in "xz"],
            [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * 2)],
        ),
        opset_imports=[helper.make_opsetid("", 17)],
        ir_version=8,
    ).SerializeToString()
    session, x = InferenceSession(model), noise()["x"]
    cancelled = onnxruntime.RunOptions()
    cancelled.terminate = True
    for feed, options, message in [
        ({"x": x, "z": x}, None, "Failed to call function"),
        ({"x": x, "z": x.T.astype(float)}, None, "Unexpected input data type"),
        ({"x": x, "z": x.T, "Failed to call function": x}, None, "Invalid input name"),
        ({"x": x, "z": x.T}, cancelled, "terminate"),
    ]:
        with pytest.raises(Exception, match=message) as caught:
            session.run(None, feed, options)
        assert type(caught.value).__module__.startswith("onnxruntime")
    assert is_right(session, model, {"x": x, "z": x.T})
    assert session.plan.provider == MIGRAPHX


@on_migraphx
@host("radeon")
def test_a_shortage_never_moves_it(driver):
    driver.handle_workspace = 0
    session = InferenceSession(chain(256, 3), memory_limit="40MiB")
    with pytest.raises(OutOfMemoryError):
        session.run(None, mebibytes(16))
    assert session.plan.provider == MIGRAPHX


def test_nor_does_a_shortage_of_which_only_migraphx_knows():
    error = RuntimeError("Failed to call function")
    assert not migraphx_failure(error)
    vars(error).update(_failed_step=Step.COMPILE, _failure_reason=b"std::bad_alloc")
    assert migraphx_failure(error)
    vars(error).update(_failure_reason=b"allocate_gpu: Gpu allocation failed: out of memory")
    assert not migraphx_failure(error)


@builds("plugin")  # It leaves the custom operator to the CPU.
@host("radeon")
def test_a_custom_operator_never_runs_twice(driver, tmp_path):
    library, source = tmp_path / "count.so", Path("tests/loading/counter_operator.cpp")
    flags = ["-std=c++17", "-shared", "-fPIC", "-I", parts.prefix("onnxruntime-headers")]
    subprocess.run(["c++", *flags, source, "-o", library], check=True)
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(str(library))
    model = layers(then=[node("Count", ["t"], ["y"], domain="test")])
    session = InferenceSession(model, options)
    assert "because the custom operator test.Count must not run twice" in str(session.plan)
    driver.run_error = 1
    with pytest.raises(Exception, match="Failed to call function"):
        session.run(None, noise())


@on_migraphx
@host("two_radeons")
def test_every_session_of_a_pool_may_move(driver):
    driver.run_error, model = 1, layers()
    with ortrocm.SessionPool(model) as pool, pytest.warns(CpuFallbackWarning) as caught:
        assert all(is_right(worker.session, model, noise()) for worker in pool._workers)
    assert ["--device=1" in str(warning.message) for warning in caught] == [False, True]
    with ortrocm.SessionPool(model, require_gpu=True) as pool:
        for worker in pool._workers:
            with pytest.raises(ProviderError):
                worker.session.run(None, noise())


@builds("migraphx", "plugin")
@host("radeon")
def test_an_input_that_is_declared_empty_never_reaches_migraphx(driver):
    source = models.model([helper.make_node("Relu", ["x"], ["y"])], [2, 0, 3])
    with pytest.warns(ortrocm.CpuFallbackWarning, match="read past the empty input 'x'"):
        session = ortrocm.InferenceSession(source)
    assert session.run(None, {"x": np.zeros((2, 0, 3), np.float32)})[0].shape == (2, 0, 3)
    assert driver.gpu.gemms == 0
