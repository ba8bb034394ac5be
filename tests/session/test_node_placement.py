"""No silent CPU: a session is judged by where its nodes went."""

import logging

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import ortrocm
from ortrocm.loading import registry
from tests.models import chain, model, rows
from tests.support import AMD, CPU, MIGRAPHX, amd_builds, builds, host, with_and_without_guard

node = helper.make_node
EYE = np.eye(2, dtype=np.float32)
FEED = {"x": 3 * EYE}


def of(*nodes, weights=()):
    return model(nodes, None, weights)


DET = of(node("Det", ["x"], ["y"]))  # neither provider has this operator


@amd_builds
@with_and_without_guard
def test_a_session_with_no_node_on_the_gpu_warns_or_raises(guarded, driver, tmp_path, capfd):
    (tmp_path / "det.onnx").write_bytes(DET)
    for source in (DET, tmp_path / "det.onnx"):
        with pytest.warns(ortrocm.CpuFallbackWarning, match=f"{AMD} took no node .* left 1 to"):
            session = ortrocm.InferenceSession(source)
        assert session.run(None, FEED)[0] == 9
        assert session.get_providers() == [AMD, CPU]
        assert "nodes: none on the GPU, 1 on the CPU" in str(session.plan)
        session.close()
        with pytest.raises(ortrocm.ProviderError, match=r"require_gpu is set, but .* no node"):
            ortrocm.InferenceSession(source, require_gpu=True)
        assert not registry.open_sessions()
    with pytest.raises(ortrocm.ProviderError, match="took no node"):
        ortrocm.InferenceSession(DET, require_gpu=True, allocator="onnxruntime")
    assert "[V:" not in capfd.readouterr().err


@amd_builds
@host("radeon")
def test_tiny_and_folded_models_pass_and_weights_spare_the_second_load(driver, caplog):
    caplog.set_level(logging.DEBUG, "ortrocm")
    eye = [numpy_helper.from_array(EYE, "w")]
    folded = ortrocm.InferenceSession(of(node("Det", ["w"], ["y"]), weights=eye), require_gpu=True)
    assert folded.run(None, FEED)[0] == 1
    tiny = ortrocm.InferenceSession(model([node("Relu", ["x"], ["y"])], [2, 2]), require_gpu=True)
    assert "none on the GPU" not in str(tiny.plan)
    assert f"Nodes by provider: {{'{AMD}': 1}}" in caplog.text

    caplog.clear()
    options = onnxruntime.SessionOptions()
    session = ortrocm.InferenceSession(chain(), options, require_gpu=True)
    np.testing.assert_array_equal(session.run(None, rows())[0], rows()["x"])
    assert "once more" not in caplog.text
    with pytest.raises(RuntimeError):  # the caller's options are as they were
        options.get_session_config_entry("session.record_ep_graph_assignment_info")


@builds("migraphx")
@host("radeon")
def test_a_model_in_onnx_runtimes_format_and_an_attached_provider(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "det.ort")
    onnxruntime.InferenceSession(DET, options, [CPU])
    with pytest.raises(ortrocm.ProviderError, match="took no node"):
        ortrocm.InferenceSession(tmp_path / "det.ort", require_gpu=True)

    options = onnxruntime.SessionOptions()
    options.add_provider(MIGRAPHX, {})
    with pytest.raises(ortrocm.ProviderError, match="took no node"):
        ortrocm.InferenceSession(DET, options, require_gpu=True)
