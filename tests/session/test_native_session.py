"""Programs that use ONNX Runtime's private names on a session."""

from unittest import mock

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import ortrocm
from tests.models import chain, model, rows
from tests.support import CPU, amd_builds, host


def assert_answers(session):
    np.testing.assert_array_equal(session.run(None, rows())[0], rows()["x"])


def test_a_mock_takes_the_runs_until_it_is_removed():
    session = ortrocm.InferenceSession(chain(), providers=[CPU])
    with mock.patch.object(session, "_sess") as native:
        native.is_webgpu_graph_capture_enabled.return_value = False
        native.run.return_value = ["mocked"]
        assert session._sess is native
        assert session.run(None, rows()) == ["mocked"]
    assert_answers(session)


@amd_builds
@host("radeon")
def test_a_wrapper_sees_the_runs_and_the_session_is_managed_again_after_it(driver):
    session = ortrocm.InferenceSession(chain())
    spy = mock.Mock(wraps=session._sess)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(session, "_sess", spy)
        assert_answers(session)
    assert_answers(session)
    assert (spy.run.call_count, session.memory_usage().held > 0) == (1, True)


@amd_builds
@host("radeon")
def test_a_model_stays_only_while_the_program_holds_its_native_session(driver):
    session = ortrocm.InferenceSession(chain())
    assert hasattr(session, "_sess")
    with mock.patch.object(session, "_sess"):
        pass
    session.unload()
    assert driver.allocated == [0]

    run = session._sess.run
    with pytest.raises(ortrocm.OrtRocmError, match="holds its private `_sess`"):
        session.unload()
    del run
    session.unload()
    assert_answers(session)


def test_closing_a_session_whose_native_one_was_replaced_closes_its_own():
    session = ortrocm.InferenceSession(chain(), providers=[CPU])
    session._sess = mock.Mock()
    session.close()
    assert session._sess is None
    with pytest.raises(ortrocm.OrtRocmError, match="closed"):
        session.run(None, rows())


def test_optimizers_can_be_disabled_when_the_session_is_made_again(tmp_path):
    nodes = [helper.make_node("Identity", ["x"], ["t"]), helper.make_node("Relu", ["t"], ["y"])]
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(written := tmp_path / "optimized.onnx")
    session = ortrocm.InferenceSession(model(nodes, [4, 8]), options, [CPU])
    assert b"Identity" not in written.read_bytes()
    session._create_inference_session([CPU], None, disabled_optimizers=["EliminateIdentity"])
    assert b"Identity" in written.read_bytes()


def test_the_base_class_runs_a_binding():
    session = ortrocm.InferenceSession(chain(), providers=[CPU])
    binding = session.io_binding()
    binding.bind_cpu_input("x", rows()["x"])
    binding.bind_output("y")
    onnxruntime.InferenceSession.run_with_iobinding(session, binding)
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], rows()["x"])
