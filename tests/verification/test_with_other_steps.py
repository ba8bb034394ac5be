"""The check together with padding, warm(), RunOptions and the move to the CPU."""

import random

import numpy as np
import onnxruntime
import pytest
from onnxruntime.capi import _pybind_state as native

from ortrocm import CpuFallbackWarning, InferenceSession, ProviderError
from ortrocm.loading.cpu_session import CpuSession, CpuUnavailable
from ortrocm.shapes.chunks import Chunk
from tests.compiling.support import session as compiling_session
from tests.compiling.support import slow_compiles
from tests.shapes.test_sessions import assert_right, feed_of, pooling
from tests.support import CPU, MIGRAPHX, host

from .support import is_right, layers, noise, on_cpu, on_migraphx

pytestmark = [on_migraphx, host("radeon")]
MODEL = layers()


def zeros(rows):
    return {"x": np.zeros((rows, 8), np.float32)}


def is_right_while_shrinking(session, feed):
    """ONNX Runtime refuses this option on a session that has no such arena."""
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "gpu:0")
    return np.allclose(session.run(None, feed, options), on_cpu(MODEL, feed), atol=1e-4)


def test_a_wish_to_shrink_the_gpus_arena_does_not_fail_the_cpus_runs(driver):
    driver.wrong_answers, session = 50, InferenceSession(MODEL)
    feeds = [zeros(4), zeros(4), *map(noise, range(5))]
    with pytest.warns(CpuFallbackWarning):
        assert all(is_right_while_shrinking(session, feed) for feed in feeds)
    assert session.plan.provider == CPU


def test_nor_those_while_a_program_compiles(tmp_path):
    session = compiling_session(MODEL, while_compiling="cpu")
    with slow_compiles(tmp_path):
        assert is_right_while_shrinking(session, noise())


def test_the_first_real_input_after_warm_is_checked(driver):
    session = InferenceSession(MODEL)
    session.warm({"x": (4, 8)})
    driver.wrong_answers = 50  # As a fault that the made-up input does not show.
    assert is_right(session, MODEL, noise())


def test_warm_ups_on_zeros_count_as_one_input_whatever_their_sizes(driver):
    driver.wrong_answers, session = 50, InferenceSession(MODEL, pad=True)
    for rows in range(8, 1, -1):
        session.run(None, zeros(rows))
    assert is_right(session, MODEL, noise())


def test_a_thousand_chunks_of_zeros_do_not_clear_a_suspect_program(driver):
    driver.wrong_answers, session = 50, InferenceSession(MODEL, pad=True)
    assert is_right(session, MODEL, noise(rows=1))
    session.run(None, zeros(1024))
    assert is_right(session, MODEL, noise(1))


def test_after_a_padded_answer_has_differed_no_bound_spares_the_exact_one(driver, monkeypatch):
    session, run_within = InferenceSession(MODEL, pad=True), CpuSession.run_within

    def slow_for_many_rows(cpu, seconds, run):
        if len(run.feed["x"]) > 8:
            raise CpuUnavailable("the CPU takes too long", timed_out=True)
        return run_within(cpu, seconds, run)

    monkeypatch.setattr(CpuSession, "run_within", slow_for_many_rows)
    driver.wrong_answers = 50
    assert is_right(session, MODEL, noise(rows=2))
    assert is_right(session, MODEL, noise(rows=64))


def test_nor_does_a_stored_pass(driver, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    assert is_right(InferenceSession(path), MODEL, noise(rows=3), ["y"])
    session = InferenceSession(path, pad=True)
    assert is_right(session, MODEL, noise(rows=4), ["y"])
    driver.wrong_answers = 50
    assert is_right(session, MODEL, noise(1, rows=3), ["y"])


def test_a_split_alone_does_not_vouch_for_padding(monkeypatch):
    def with_an_open_mask(chunk, padded=Chunk.padded):
        return {**(feed := padded(chunk)), "mask": np.ones_like(feed["mask"])}

    monkeypatch.setattr(Chunk, "padded", with_an_open_mask)
    session = compiling_session(pooling(), pad=True)
    for feed in (feed_of(3, 5), feed_of(6, 5), feed_of(3, 2)):
        assert_right(session.run(None, feed), feed)


def test_output_names_from_a_generator_outlast_a_move(driver):
    driver.wrong_answers, session = 50, InferenceSession(MODEL, enable_fallback=False)
    with pytest.raises(ProviderError, match="answers wrongly"):
        [session.run(["y"], noise(seed)) for seed in range(3)]
    session.enable_fallback()
    with pytest.warns(CpuFallbackWarning):
        answer = session.run((name for name in ["y"]), noise())
    np.testing.assert_allclose(answer, on_cpu(MODEL, noise()), atol=1e-4)


def test_the_plan_says_that_vectors_of_ort_values_are_not_checked():
    session = InferenceSession(MODEL, providers=[MIGRAPHX])
    feeds, fetches = native.OrtValueVector(), native.OrtValueVector()
    feeds.push_back(onnxruntime.OrtValue.ortvalue_from_numpy(x := noise()["x"])._ortvalue)
    on_host = native.OrtDevice(native.OrtDevice.cpu(), native.OrtDevice.default_memory(), 0)
    session.run_with_ortvaluevector(
        onnxruntime.RunOptions(), ["x"], feeds, ["y"], fetches, [on_host]
    )
    np.testing.assert_allclose(fetches[0].numpy(), on_cpu(MODEL, {"x": x})[0], atol=1e-4)
    assert "not checked in runs through run_with_ortvaluevector" in str(session.plan)


def serve_at_random(session, chance):
    """Warm-ups, idle times and real requests in any order. Each real one must be answered right."""
    for step in range(12):
        rows, names = chance.choice([1, 2, 3, 4, 8, 20]), chance.choice([None, ["y"]])
        match chance.choice(["zeros", "warm", "unload", "idle", "shrink", "run", "run"]):
            case "zeros":
                session.run(names, zeros(rows))
            case "warm":
                session.warm({"x": (rows, 8)})
            case "unload" if session.plan.provider != CPU:
                session.unload()
            case "idle" if session.plan.provider != CPU:
                session._lifecycle.owner.cpu.drop()
            case "shrink":
                assert is_right_while_shrinking(session, noise(step % 2, rows))
            case _:
                assert is_right(session, MODEL, noise(step % 2, rows), names)


@pytest.mark.filterwarnings("ignore::ortrocm.CpuFallbackWarning")
@pytest.mark.parametrize("error", [0, 50])
def test_in_any_order_no_answer_is_wrong_and_no_correct_gpu_is_left(error, driver, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(MODEL)
    driver.wrong_answers = error
    for seed in range(40):
        chance = random.Random(seed)
        with InferenceSession(chance.choice([path, MODEL]), pad=chance.random() < 0.7) as session:
            serve_at_random(session, chance)
            assert error or session.plan.provider == MIGRAPHX
