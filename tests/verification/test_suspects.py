"""Only an agreement clears a program that has given a suspect answer."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

from ortrocm import CpuFallbackWarning, InferenceSession, ProviderError
from ortrocm.loading.cpu_session import CpuSession
from ortrocm.verification import judge, trial
from tests.support import CPU, MIGRAPHX, builds, host

from .support import graph_of, is_right, layers, node, noise, on_cpu, on_migraphx

MODEL = layers()


@on_migraphx
@host("radeon")
@pytest.mark.parametrize("then", ["the same", "another", "one that tells nothing"])
def test_a_suspect_program_moves_the_session_once_the_time_is_used_up(then, driver, monkeypatch):
    feeds = {"the same": noise(), "another": noise(1)}
    driver.wrong_answers = 50
    session = InferenceSession(MODEL)
    assert is_right(session, MODEL, noise())
    monkeypatch.setattr(judge, "ALLOWANCE", -1000)
    with pytest.warns(CpuFallbackWarning, match="answers wrongly.*: the output 'y' is off by"):
        assert is_right(session, MODEL, feeds.get(then, {"x": np.ones((4, 8), np.float32)}))


@on_migraphx
@host("radeon")
def test_an_agreement_clears_a_suspect_program_even_once_the_time_is_used_up(driver, monkeypatch):
    driver.wrong_answers, session = 50, InferenceSession(MODEL)
    assert is_right(session, MODEL, noise())
    monkeypatch.setattr(judge, "ALLOWANCE", -1000)
    driver.wrong_answers = 0
    assert is_right(session, MODEL, noise(1))
    assert session.plan.provider == MIGRAPHX
    assert not any(word in str(session.plan) for word in ("suspect", "not checked"))


@on_migraphx
@host("radeon")
def test_inputs_that_tell_nothing_do_not_clear_a_suspect_program(driver):
    driver.wrong_answers, session = 50, InferenceSession(MODEL)
    levels = [{"x": np.full((4, 8), level, np.float32)} for level in range(8)]
    with pytest.warns(CpuFallbackWarning, match="on 3 inputs"):
        assert all(is_right(session, MODEL, x) for x in (noise(0), *levels, noise(1), noise(2)))


@on_migraphx
@host("radeon")
def test_nor_do_repeats_of_such_an_input(driver):
    driver.wrong_answers, session = 50, InferenceSession(MODEL)
    assert is_right(session, MODEL, noise())
    for _ in range(trial.MOST_REPEATS + 2):
        session.run(None, {"x": np.zeros((4, 8), np.float32)})
    assert is_right(session, MODEL, noise())


@on_migraphx
@host("radeon")
def test_a_suspect_program_is_an_error_once_the_cpu_cannot_load_the_model(driver, tmp_path):
    (path := tmp_path / "a model.onnx").write_bytes(MODEL)
    driver.wrong_answers, session = 50, InferenceSession(path)
    assert is_right(session, MODEL, noise())
    session._lifecycle.owner.cpu.drop()  # As after an idle time.
    path.write_bytes(layers(sinh_at=1))
    with pytest.raises(ProviderError, match=r"(?s)answers wrongly.*a model\.onnx has changed"):
        session.run(None, noise())


@builds("plugin")  # It leaves the random operator to the CPU.
@host("radeon")
@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_a_suspect_answer_moves_a_model_that_can_be_checked_only_once(dtype, driver):
    feed, weights = {"x": np.arange(32, dtype=dtype).reshape(4, 8)}, noise(rows=8)["x"]
    nodes = [
        node("Cast", ["x"], ["t"], to=TensorProto.FLOAT),
        node("MatMul", ["t", "w"], ["y"]),
        node("RandomNormalLike", ["y"], ["r"], seed=1.0),
    ]
    model = graph_of(nodes, feed, ("y", "r"), w=weights)
    driver.wrong_answers = 50
    session, stock = InferenceSession(model), InferenceSession(model, providers=[CPU])
    with pytest.warns(CpuFallbackWarning, match="answers wrongly"):
        answers = [session.run(None, feed) for _ in range(3)]
    np.testing.assert_allclose(answers, [stock.run(None, feed) for _ in range(3)], atol=1e-4)


@on_migraphx
@host("radeon")
def test_a_suspect_program_is_checked_under_another_list_of_outputs_too(driver, monkeypatch):
    driver.wrong_answers, session = 50, InferenceSession(MODEL)
    assert is_right(session, MODEL, noise())
    monkeypatch.setattr(judge, "ALLOWANCE", -1000)
    with pytest.warns(CpuFallbackWarning, match="answers wrongly"):
        assert is_right(session, MODEL, noise(), ["y"])


@on_migraphx
@host("radeon")
def test_run_options_do_not_clear_a_suspect_input(driver):
    model = onnx.load_from_string(MODEL)
    model.graph.input.append(helper.make_tensor_value_info("w0", TensorProto.FLOAT, [8, 8]))
    driver.wrong_answers, session = 50, InferenceSession(model.SerializeToString())
    for options in (None, onnxruntime.RunOptions(), None):
        answer = session.run(None, noise(), options)
        np.testing.assert_allclose(answer, on_cpu(MODEL, noise()), atol=1e-4)


@on_migraphx
@host("radeon")
def test_a_suspect_input_moves_the_session_if_its_next_check_fails(driver, monkeypatch):
    driver.wrong_answers, session = 50, InferenceSession(MODEL)
    assert is_right(session, MODEL, noise())
    monkeypatch.setattr(CpuSession, "run", lambda *_: 1 / 0)
    with pytest.warns(CpuFallbackWarning, match="answers wrongly"):
        assert is_right(session, MODEL, noise())


@on_migraphx
@host("radeon")
def test_inputs_that_tell_nothing_do_not_clear_it_under_another_list_of_outputs(driver):
    driver.wrong_answers, session = 50, InferenceSession(MODEL)
    assert is_right(session, MODEL, noise())
    for level in range(trial.MOST_INPUTS):
        session.run(["y"], {"x": np.full((4, 8), level, np.float32)})
    assert is_right(session, MODEL, noise(), ["y"])


@on_migraphx
@host("radeon")
def test_a_program_that_has_been_cleared_stays_so(driver, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    driver.wrong_answers, session = 50, InferenceSession(path)
    assert is_right(session, MODEL, noise())
    driver.wrong_answers = 0
    assert is_right(session, MODEL, noise(1))
    session._lifecycle.owner.cpu.drop()  # As after an idle time.
    path.write_bytes(layers(sinh_at=1))
    assert is_right(session, MODEL, noise(2), ["y"])


@on_migraphx
@host("radeon")
def test_repeats_do_not_settle_a_program_while_it_is_being_checked(driver, monkeypatch):
    monkeypatch.setattr(trial, "MOST_REPEATS", 1)
    session, zeros = InferenceSession(MODEL), {"x": np.zeros((4, 8), np.float32)}
    session.run(None, zeros)
    checking, go_on, run_within = threading.Event(), threading.Event(), CpuSession.run_within

    def held_up(*arguments):
        checking.set()
        go_on.wait(60)
        return run_within(*arguments)

    monkeypatch.setattr(CpuSession, "run_within", held_up)
    driver.wrong_answers = 50
    with ThreadPoolExecutor(2) as threads:
        checked = threads.submit(is_right, session, MODEL, noise())
        assert checking.wait(60)
        wait([threads.submit(session.run, None, zeros)], timeout=0.5)
        go_on.set()
    assert checked.result()
    assert is_right(session, MODEL, noise())
