"""Padding in a session, on the real providers over the stand-in MIGraphX."""

import json
import os
import threading

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

import ortrocm
from ortrocm.memory import out_of_memory
from ortrocm.shapes.chunks import Chunk
from ortrocm.sizes import MIB
from tests.compiling.support import (
    COMPILED,
    LOADED,
    cost,
    on_migraphx,
    session,
    slow_compiles,
    times,
    wait_for,
)
from tests.models import chain, minilm, rows, tokens
from tests.support import MIGRAPHX, builds, cli, host

pytestmark = on_migraphx
NOTHING = (0, 0)


@pytest.fixture(autouse=True)
def free_handles(request):
    if "SIMULATED_HOST" in os.environ:
        request.getfixturevalue("driver").handle_workspace = 0


def pooling(width=8):
    """Twice each token, and the sum of the tokens that a mask selects. The stand-in computes it."""
    shapes = {
        "x": ["batch", "tokens", width],
        "mask": ["batch", 1, "tokens"],
        "doubled": ["batch", "tokens", width],
        "total": ["batch", 1, width],
    }
    x, mask, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)
        for name, shape in shapes.items()
    )
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["doubled"]),
        helper.make_node("MatMul", ["mask", "x"], ["total"]),
    ]
    weight = numpy_helper.from_array(2 * np.eye(width, dtype=np.float32), "w")
    graph = helper.make_graph(nodes, "pooling", [x, mask], outputs, [weight])
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def feed_of(batch, length, width=8):
    x = np.random.default_rng(batch).integers(1, 9, (batch, length, width)).astype(np.float32)
    return {"x": x, "mask": np.ones((batch, 1, length), np.float32)}


def assert_right(outputs, feed):
    for output, wanted in zip(outputs, (2 * feed["x"], feed["mask"] @ feed["x"]), strict=True):
        np.testing.assert_array_equal(output, wanted, strict=True)


def serve(running, *shapes, width=8):
    """Checks each answer, and returns the compiles and loads that they took."""

    def run():
        for shape in shapes:
            assert_right(running.run(None, feed := feed_of(*shape, width)), feed)

    return cost(run)


@pytest.fixture
def path(tmp_path):
    """Programs of a model from a file are stored, and so are not all kept."""
    (path := tmp_path / "pooling.onnx").write_bytes(pooling())
    return path


@host("radeon")
def test_many_shapes_take_two_programs_and_the_plan_says_why(path):
    running = session(path)
    assert serve(running, (3, 5), (3, 5)) == COMPILED
    assert "shapes: the first is compiled exactly" in str(running.plan)

    assert serve(running, (1, 1), (7, 4), (3, 2)) == NOTHING
    assert serve(running, *((batch, 7 * batch) for batch in range(2, 12))) == COMPILED

    assert "shapes: pads batch (also split) and tokens (masked by mask)\n" in str(running.plan)
    assert running.compile_stats().padded_runs == 13


@host("radeon")
def test_a_long_feed_does_not_push_out_the_program_for_short_ones(path):
    running = session(path)
    serve(running, (2, 5), (2, 100), (2, 300))

    assert running.compile_stats().kept == 2
    assert serve(running, (9, 100), (1, 400)) == NOTHING


@host("radeon")
def test_feeds_are_padded_to_the_shapes_that_were_warmed(path):
    running = session(path)
    running.warm({"x": (4, 16, 8)})
    assert serve(running, (3, 5), (9, 16)) == NOTHING

    running.warm({"x": (2, 40, 8)})

    assert serve(running, (3, 33), (1, 2)) == NOTHING
    assert running.compile_stats().padded_runs == 4


@host("radeon")
def test_the_cpu_answers_while_the_program_to_pad_to_compiles(path, tmp_path):
    running = session(path, while_compiling="cpu")
    running.warm({"x": (2, 5, 8)})
    with slow_compiles(tmp_path):
        serve(running, (3, 9))
        stats = running.compile_stats()
    assert (stats.padded_runs, stats.cpu_runs > 0) == (0, True)

    wait_for(lambda: serve(running, (5, 20)) and running.compile_stats().padded_runs)

    assert running.compile_stats().compiles == 2


@host("radeon")
def test_a_loaded_program_serves_before_one_on_the_disk(path):
    running = session(path)
    serve(running, (2, 5), (2, 6))
    assert serve(running, (2, 5), (1, 3)) == NOTHING

    running.unload()

    assert serve(running, (1, 3)) == LOADED


def deterministic():
    options = onnxruntime.SessionOptions()
    options.use_deterministic_compute = True
    return options


def with_own_weights():
    options = onnxruntime.SessionOptions()
    weights = onnxruntime.OrtValue.ortvalue_from_numpy(2 * np.eye(8, dtype=np.float32))
    options.add_initializer("w", weights)
    with_own_weights.alive = weights
    return options


@host("radeon")
def test_settings_that_turn_it_off_are_named_in_the_plan(monkeypatch):
    def refusal(**keywords):
        running = session(pooling(), **keywords)
        assert sum(serve(running, (3, 5), (2, 4))) == 2
        return str(running.plan)

    assert "shapes: pads nothing: pad is off" in refusal(pad=False)
    assert "use_deterministic_compute is set" in refusal(session_options=deterministic())
    assert "SessionOptions hold initializers" in refusal(session_options=with_own_weights())
    with monkeypatch.context() as patch:
        patch.setenv("ORT_MIGRAPHX_MAX_DYNAMIC_BATCH", "4")
        assert "the provider's own max_dynamic_batch is set" in str(session(pooling()).plan)
        patch.setenv("ORT_MIGRAPHX_FP8_ENABLE", "1")
        assert "calibrated" in str(session(pooling()).plan)
    monkeypatch.setenv("ORTROCM_PAD", "off")
    assert "pad is off" in refusal()
    assert serve(session(pooling(), pad=True), (3, 5), (2, 4)) == LOADED
    with pytest.raises(ValueError, match="pad"):
        session(pooling(), pad="maybe")


@builds("migraphx")
@host("radeon")
def test_minilm_is_proved_at_the_precision_of_its_session(driver, monkeypatch):
    driver.skip_arithmetic = 1
    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    in_fp16 = session(minilm(), {"migraphx_bf16_enable": "1"}, verify=False)
    monkeypatch.delenv("ORT_MIGRAPHX_FP16_ENABLE")
    in_fp32 = session(minilm(), verify=False)

    lines = [str(each._lifecycle.owner.steps.padder._proved()) for each in (in_fp16, in_fp32)]

    assert "not sequence_length: at Softmax" in lines[0]
    assert "and sequence_length (masked by attention_mask, up to 512)" in lines[1]
    in_fp32.run(None, tokens(2, 9))
    assert cost(lambda: in_fp32.run(None, tokens(5, 7))) == NOTHING


@host("radeon")
def test_a_file_that_has_changed_is_not_proved_from(path):
    running = session(path)
    serve(running, (3, 5))

    path.write_bytes(times(2))

    assert serve(running, (2, 4)) == COMPILED
    assert "has changed" in str(running.plan)


@host("radeon")
def test_bad_feeds_get_stocks_errors_and_compile_nothing(path):
    running = session(path)
    serve(running, (3, 5), (2, 4))

    def run():
        with pytest.raises(InvalidArgument, match="Got: 9 Expected: 8"):
            running.run(None, feed_of(2, 4, 9))
        with pytest.raises(InvalidArgument, match="Unexpected input data type"):
            running.run(None, {**feed_of(2, 4), "x": np.ones((2, 4, 8))})
        with pytest.raises(ValueError, match="Required inputs"):
            running.run(None, {"x": feed_of(2, 4)["x"]})

    assert cost(run) == NOTHING


@host("radeon")
def test_a_padded_size_that_does_not_fit_gives_way_to_the_exact_one(driver):
    running = session(pooling(512), memory_limit=24 * MIB)
    serve(running, (1, 4), width=512)

    assert serve(running, (1, 2049), width=512) == (2, 0)

    assert running.plan.provider == MIGRAPHX
    assert out_of_memory.raised.count == 0
    assert serve(running, (1, 2049), (1, 2048), width=512) == NOTHING


@host("radeon")
def test_no_model_is_evicted_for_the_sake_of_padding(driver):
    idle, running = session(chain(2048, 1)), session(pooling(512))
    idle.run(None, rows(1, 2048))
    serve(running, (1, 4), width=512)
    ortrocm.set_process_limit(idle.memory_usage().held + 24 * MIB)

    serve(running, (1, 2049), width=512)

    assert idle.loaded


def while_padding(monkeypatch, before, after=lambda: None):
    """Calls one function as each chunk is about to run, and the other as the exact shape is."""
    from ortrocm.session.padding import NextSteps

    padded, run_exact = Chunk.padded, NextSteps.run_exact
    monkeypatch.setattr(Chunk, "padded", lambda chunk: (before(), padded(chunk))[1])
    monkeypatch.setattr(NextSteps, "run_exact", lambda *given: (after(), run_exact(*given))[1])


@pytest.mark.parametrize("fault", ["compile_error", "run_error", "wrong_answers"])
@host("radeon")
def test_a_fault_of_the_padded_size_alone_keeps_the_session_on_the_gpu(
    fault, path, driver, monkeypatch, recwarn
):
    running, tries = session(path), []
    serve(running, (2, 5))
    while_padding(
        monkeypatch,
        lambda: (tries.append(1), setattr(driver, fault, 50)),
        lambda: setattr(driver, fault, 0),
    )

    assert serve(running, (2, 6)) == (2, 0)
    assert serve(running, (2, 6)) == NOTHING

    assert (running.plan.provider, len(tries), len(recwarn)) == (MIGRAPHX, 1, 0)


@host("radeon")
def test_a_program_that_passed_its_check_is_checked_again_when_first_padded(
    path, driver, monkeypatch
):
    running = session(path)
    serve(running, (2, 5))
    while_padding(
        monkeypatch,
        lambda: setattr(driver, "wrong_answers", 50),
        lambda: setattr(driver, "wrong_answers", 0),
    )

    assert serve(running, (2, 4)) == COMPILED


@host("radeon")
def test_a_gpu_that_is_wrong_for_every_shape_is_still_left(path, driver):
    running = session(path)
    serve(running, (2, 5))
    driver.wrong_answers = 50

    with pytest.warns(ortrocm.CpuFallbackWarning, match="answers wrongly"):
        serve(running, (3, 4), (4, 3), (5, 9), (6, 2))


@host("radeon")
def test_terminate_ends_a_run_between_its_chunks(path, driver, monkeypatch):
    running, options, chunks = session(path), onnxruntime.RunOptions(), []
    serve(running, (1, 5))

    def note_chunk():
        chunks.append(1)
        options.terminate = len(chunks) == 3

    def run():
        with pytest.raises(Fail, match="terminate"):
            running.run(None, feed_of(9, 5), options)

    while_padding(monkeypatch, note_chunk)
    assert (cost(run), len(chunks)) == (NOTHING, 3)
    assert serve(running, (9, 5)) == NOTHING


@host("radeon")
def test_threads_share_the_programs(path):
    running, failures = session(path), []
    serve(running, (2, 5))

    def work(number):
        try:
            serve(running, *((2 + (number + n) % 5, 1 + (7 * n + number) % 90) for n in range(20)))
        except Exception as error:
            failures.append(error)

    def run():
        threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    assert (cost(run)[0], failures) == (1, [])


@host("radeon")
def test_run_async_is_padded_and_ort_values_are_not(path):
    running, done, answers = session(path), threading.Event(), []
    serve(running, (3, 5))

    def run():
        running.run_async(None, feed_of(2, 4), lambda *a: (answers.extend(a[0]), done.set()), None)
        assert done.wait(60)

    assert cost(run) == NOTHING
    assert_right(answers, feed_of(2, 4))
    values = {k: onnxruntime.OrtValue.ortvalue_from_numpy(v) for k, v in feed_of(2, 4).items()}
    assert cost(lambda: running.run_with_ort_values(None, values)) == COMPILED


@host("radeon")
def test_a_pool_takes_the_keyword():
    with (
        ortrocm.SessionPool(pooling()) as padded,
        ortrocm.SessionPool(pooling(), pad=False) as exact,
    ):
        assert [sum(serve(pool, (3, 5), (2, 4))) for pool in (padded, exact)] == [1, 2]


@host("radeon")
def test_compile_makes_the_programs_that_a_padded_session_asks_for(path):
    shapes = ["--shape=x=2x5x8", "--shape=x=9x100x8", "--shape=x=3x300x8"]

    def compiled(**variables):
        result = cli("compile", path, *shapes, "--json", env={**os.environ, **variables})
        assert result.returncode == 0, result.stderr
        return [tuple(run["shapes"]["x"][:2]) for run in json.loads(result.stdout)["runs"]]

    assert compiled(ORTROCM_PAD="0") == [(2, 5), (9, 100), (3, 300)]
    assert compiled() == [(2, 5), (9, 100), (3, 300), (1, 512), (2, 128)]
    assert serve(session(path), (2, 5), (7, 33), (9, 100), (5, 290)) == (0, 3)
