"""What hits, and what never may."""

import os
import shutil
import threading
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ortrocm.compiling import compile_cache
from ortrocm.hardware import libraries
from tests.models import model, rows
from tests.simulator.build import distribution
from tests.support import builds, host

from .support import (
    COMPILED,
    LOADED,
    check,
    cost,
    finish,
    on_migraphx,
    same_size_and_time,
    save_external,
    session,
    slow_compiles,
    split,
    start,
    stored,
    times,
    wait_for,
    warnings_in,
    worker,
)

pytestmark = on_migraphx
TUNE = "exhaustive_tune" if distribution() == "plugin" else "migraphx_exhaustive_tune"


@host("radeon")
def test_a_second_start_compiles_nothing(tmp_path, driver):
    (tmp_path / "static.onnx").write_bytes(times(3, batch=4))
    save_external(times(5), tmp_path / "external.onnx")
    program = """
start(times(2), 2)
start(os.environ["MODELS"] + "/static.onnx", 3)
start(os.environ["MODELS"] + "/external.onnx", 5)
start(split(2, 3, batch=1), 6, rows(1))
with session(split(3, 4)) as running:
    for count in map(int, os.environ["ORDER"]):
        check(running, 12, rows(count))
"""
    finish(worker(program, MODELS=str(tmp_path), ORDER="12"))
    assert driver.compiles == len(stored()) == 1 + 1 + 1 + 2 + 2 * 2
    moved = shutil.copytree(tmp_path, tmp_path / "elsewhere")
    compiles, loads = cost(lambda: finish(worker(program, MODELS=str(moved), ORDER="21")))
    assert compiles == 0
    assert loads >= len(stored())


@host("radeon")
def test_another_model_never_hits_under_the_same_name_size_and_time(tmp_path):
    path, square = tmp_path / "model.onnx", rows(8)
    for batch in ("batch", 8):
        path.write_bytes(times(2, batch=batch))
        assert [start(path, 2, square) for _ in range(2)] == [COMPILED, LOADED]
        with same_size_and_time(path):
            path.write_bytes(times(3, batch=batch))
        assert start(path, 3, square) == COMPILED

        assert start(save_external(times(4, batch=batch), path), 4, square) == COMPILED
        with same_size_and_time(path, path.with_suffix(".data")):
            save_external(times(5, batch=batch), path)
        assert [start(path, 5, square) for _ in range(2)] == [COMPILED, LOADED]

    weight = 2 * np.eye(8, dtype=np.float32)
    path.write_bytes(times(2, "Add"))
    np.testing.assert_array_equal(session(path).run(None, square)[0], square["x"] + weight)
    with same_size_and_time(path):
        path.write_bytes(times(2, "Mul"))
    np.testing.assert_array_equal(session(path).run(None, square)[0], square["x"] * weight)

    start(split(2, 3), 6)
    assert start(split(2, 5), 10) == (1, 1)  # one piece has changed, and the other has not

    # The same weights under each other's names.
    left, right = np.triu(np.ones((8, 8), np.float32)), np.tril(np.ones((8, 8), np.float32))
    nodes = [helper.make_node("MatMul", *names) for names in ((("x", "a"), "t"), (("t", "b"), "y"))]
    for a, b in ((left, right), (right, left)):
        weights = [numpy_helper.from_array(a, "a"), numpy_helper.from_array(b, "b")]
        (answer,) = session(model(nodes, ["batch", 8], weights)).run(None, square)
        np.testing.assert_array_equal(answer, square["x"] @ a @ b)


@host("two_radeons")
def test_another_precision_tuning_or_shape_never_hits_and_a_twin_gpu_does(driver):
    source, feed = times(1), {"x": rows()["x"] + np.float32(1 / 3)}
    assert start(source, 1, feed) == COMPILED
    half = session(source, {"migraphx_fp16_enable": "1"})
    assert cost(lambda: half.run(None, feed)) == COMPILED
    for running in (half, session(source, {"migraphx_fp16_enable": "1"})):
        np.testing.assert_array_equal(running.run(None, feed)[0], feed["x"].astype(np.float16))
    assert (driver.compiles, driver.loads) == (2, 1)
    assert start(source, 1, feed, {TUNE: "1"}) == COMPILED
    assert start(source, 1, rows(5)) == COMPILED

    before = driver.gpus[0].allocations
    assert start(source, 1, feed, device=1) == LOADED
    assert driver.gpus[0].allocations == before

    weight = numpy_helper.from_array(np.ones((1, 1, 1, 1), np.float32), "w")
    image = model([helper.make_node("Conv", ["x", "w"], ["y"])], [1, 1, "h", "w"], [weight])
    for shape in ((1, 1, 4, 8), (1, 1, 8, 4)):
        assert start(image, 1, {"x": rows()["x"].reshape(shape)}) == COMPILED


@host("radeon")
def test_another_target_build_or_variable_never_hits(tmp_path, driver):
    def restart(**variables):
        return cost(lambda: finish(worker("start(times(2), 2)", **variables)))

    assert start(times(2), 2) == COMPILED
    assert restart(MIGRAPHX_DISABLE_MLIR="1") == COMPILED

    for stem in ("libmigraphx_c", "libmigraphx_gpu"):
        (original,) = map(Path, libraries.loaded(stem))
        copy = Path(shutil.copy2(original, tmp_path))
        preload = f"{os.environ.get('LD_PRELOAD', '')} {copy}"
        assert stem != "libmigraphx_c" or restart(LD_PRELOAD=preload) == LOADED
        with same_size_and_time(copy):  # a word in an error message
            copy.write_bytes(original.read_bytes().replace(b" failed", b" Failed", 1))
            copy.write_bytes(copy.read_bytes().replace(b"Failure", b"failure", 1))
        assert copy.read_bytes() != original.read_bytes()
        assert restart(LD_PRELOAD=preload) == COMPILED

    driver.gpu.arch = b"gfx1030:xnack+"
    assert restart() == COMPILED


@host("radeon")
def test_nothing_is_stored_under_a_key_that_may_not_be_whole(tmp_path, driver, caplog, monkeypatch):
    def assert_left_out(reason):
        assert stored() == []
        (message,) = warnings_in(caplog)
        assert reason in message

    path = save_external(times(2), tmp_path / "model.onnx")
    running, data = session(path), path.with_suffix(".data")
    with slow_compiles(tmp_path) as gate:

        def rewrite():
            wait_for(lambda: driver.compiles)
            with same_size_and_time(data):
                data.write_bytes((3 * np.eye(8, dtype=np.float32)).tobytes())
            gate.unlink()

        threading.Thread(target=rewrite).start()
        check(running, 2, rows())
    assert_left_out("model.data has changed")

    with monkeypatch.context() as patch:
        patch.setenv("MIGRAPHX_DISABLE_MLIR", "1")  # too late for MIGraphX, which reads it once
        assert start(times(2), 2) == COMPILED
    assert_left_out("MIGRAPHX_DISABLE_MLIR has changed")

    with monkeypatch.context() as patch:
        for library in compile_cache._unknown_calls:
            patch.setitem(compile_cache._unknown_calls, library, ["migraphx_onnx_options_set_new"])
        assert start(times(2), 2) == COMPILED
    assert_left_out("migraphx_onnx_options_set_new")

    assert [start(times(2), 2) for _ in range(2)] == [COMPILED, LOADED]


@builds("migraphx")
@host("radeon")
def test_a_calibrated_or_random_program_is_neither_stored_nor_kept(tmp_path, caplog, monkeypatch):
    (tmp_path / "table").write_text("TRT-8400-EntropyCalibration2\nx: 3c010a14\n")
    monkeypatch.setenv("ORT_MIGRAPHX_CACHE_PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    options = {
        "migraphx_int8_enable": "1",
        "migraphx_int8_calibration_table_name": "table",
        "migraphx_int8_use_native_calibration_table": "1",
    }
    running = session(times(2), options)
    assert cost(lambda: [running.run(None, rows(n)) for n in (1, 2) * 3]) == (6, 0)
    assert stored() == []
    (message,) = warnings_in(caplog)
    assert "calibrated on live inputs" in message

    noisy = onnx.load_from_string(times(2))
    noisy.graph.node[0].output[0] = "t"
    noisy.graph.node.append(helper.make_node("RandomNormalLike", ["t"], ["y"]))
    running = session(noisy.SerializeToString())
    assert cost(lambda: [running.run(None, rows(n)) for n in (1, 2) * 3]) == (6, 0)
    assert stored() == []
    assert "RandomNormalLike" in warnings_in(caplog)[0]
