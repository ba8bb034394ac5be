"""Idle memory goes back, idle models unload, and more models are served than fit."""

import gc
import os
import random
import sys
import threading
import time
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import ortrocm
from ortrocm.loading import unloading
from ortrocm.loading.loaded_model import LoadedModel
from ortrocm.model import files
from tests import support
from tests.differential.models import save_with_external_weights, shifting
from tests.models import model
from tests.runs import (
    assert_shifted,
    left_behind,
    numbers,
    options_with,
    run,
    wait_until,
)
from tests.simulator.driver import HELD
from tests.simulator.hosts import GIB, MIB
from tests.support import AMD, CPU, ROCM, amd_builds, builds, host, in_threads, sanitized

WIDTH = 2048  # one layer's weights take 16 MiB
X = np.arange(WIDTH, dtype=np.float32)[None]


def eventually(condition):
    deadline = time.monotonic() + 60
    wait_until(lambda: condition() or time.monotonic() > deadline)
    assert condition()


def thread_count():
    return len(os.listdir("/proc/self/task"))


def wide_models(count, folder, **keywords):
    """Sessions whose answers all differ: number n shifts by n."""
    for shift in range(count):
        (folder / f"{shift}.onnx").write_bytes(shifting(shift, width=WIDTH))
    return (ortrocm.InferenceSession(folder / f"{n}.onnx", **keywords) for n in range(count))


@amd_builds
@host("radeon")
@pytest.mark.parametrize("allocator", ["ortrocm", "onnxruntime"])
def test_an_idle_session_gives_back_what_its_runs_took(driver, monkeypatch, allocator):
    monkeypatch.setattr(unloading, "TRIM_AFTER", 1)
    driver.skip_arithmetic = True
    session = ortrocm.InferenceSession(shifting(1), allocator=allocator)
    threads, visible = thread_count(), threading.enumerate()
    run(session, numbers(0.01))
    session.trim()
    at_rest = session.memory_usage().held
    for _ in range(2):
        run(session, numbers(32))
        assert session.memory_usage().peak >= at_rest + 60 * MIB
        assert threading.enumerate() == visible
        eventually(lambda: session.memory_usage().held <= at_rest)
        eventually(lambda: thread_count() == threads)  # nothing is left to wake up
    assert session.loaded


@amd_builds
@sanitized
@host("radeon")
def test_an_unloaded_model_comes_back_the_same_without_its_files(driver, tmp_path, monkeypatch):
    before = left_behind(driver)
    for most_open in (64, 0):  # held open, and then too many for that
        monkeypatch.setattr(files, "_MOST_OPEN_FILES", most_open)
        path = save_with_external_weights(shifting(3), tmp_path / "model.onnx")
        with ortrocm.InferenceSession(path) as session:
            binding, x = session.io_binding(), numbers(1)
            binding.bind_cpu_input("x", x)
            binding.bind_output("y")
            assert_shifted(run(session, x), x, 3)

            session.unload()
            for file in tmp_path.iterdir():
                file.unlink()
            assert [i.name for i in (*session.get_inputs(), *session.get_outputs())] == ["x", "y"]
            assert session.get_modelmeta().graph_name == "test"
            assert AMD in session.get_provider_options()
            assert session.get_providers()[0] == AMD
            assert session.get_session_options()
            session.trim()
            assert not session.loaded
            assert (session.memory_usage().held, driver.gpu.allocated) == (0, before)

            session.run_with_iobinding(binding)
            assert session.loaded
            assert_shifted(binding.copy_outputs_to_cpu()[0], x, 3)
            session.unload()
            assert_shifted(binding.copy_outputs_to_cpu()[0], x, 3)
            assert_shifted(binding.get_outputs()[0].numpy(), x, 3)
            assert not session.loaded  # an answer is not lost to a GPU that has since filled up
            assert_shifted(run(session, x), x, 3)
        assert not session.loaded
        del session, binding


@amd_builds
@sanitized
@host("radeon", env={"ORTROCM_UNLOAD_AFTER": "0.2s"})
def test_an_idle_model_unloads_and_a_running_one_does_not(driver):
    before, x = left_behind(driver), numbers(0.01)
    session = ortrocm.InferenceSession(shifting(2))
    kept = ortrocm.InferenceSession(shifting(2), unload_after="never")
    eventually(lambda: not session.loaded)  # though it has never run
    assert kept.loaded
    kept.close()

    assert_shifted(run(session, x), x, 2)
    driver.gpu.gemm_us, gemms = HELD, driver.gpu.gemms
    runner = threading.Thread(target=run, args=(session, x))
    runner.start()
    wait_until(lambda: driver.gpu.gemms > gemms)
    unloads = session._lifecycle.owner.record.unloads
    time.sleep(0.5)
    assert session._lifecycle.owner.record.unloads == unloads
    driver.gpu.gemm_us = 0
    runner.join()
    assert driver.gpu.gemms == gemms + 1
    eventually(lambda: driver.gpu.allocated == before)
    assert not session.loaded


@builds("rocm")
@host("radeon")
def test_a_model_that_cannot_come_back_the_same_stays(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(shifting(1))
    overwritten = ortrocm.InferenceSession(path, name="faces")
    path.write_bytes(shifting(2, 3))
    with pytest.raises(ortrocm.OrtRocmError, match=r"Cannot unload .*faces.*model.onnx has chang"):
        overwritten.unload()
    assert_shifted(run(overwritten, numbers(0.01)), numbers(0.01), 1)

    options = options_with(enable_profiling=True, profile_file_prefix=str(tmp_path / "profile"))
    with pytest.warns(RuntimeWarning, match="unload_after has no effect.*profile"):
        profiled = ortrocm.InferenceSession(shifting(1), options, unload_after=3600)
    with pytest.raises(ortrocm.OrtRocmError, match="end_profiling"):
        profiled.unload()
    profiled.end_profiling()
    profiled.unload()

    graph = ortrocm.InferenceSession(shifting(1), providers=[(ROCM, {"enable_hip_graph": "1"})])
    with pytest.raises(ortrocm.OrtRocmError, match="captured graph"):
        graph.unload()

    seeded = [helper.make_node("RandomNormalLike", ["x"], ["y"], seed=1.0)]
    sampler = [helper.make_node("Multinomial", ["x"], ["i"])]
    sampler.append(helper.make_node("Cast", ["i"], ["y"], to=TensorProto.FLOAT))
    for nodes in (seeded, sampler):
        with pytest.raises(ortrocm.OrtRocmError, match="random numbers"):
            ortrocm.InferenceSession(model(nodes, [1, 1])).unload()
    assert (overwritten.loaded, profiled.loaded, graph.loaded) == (True, False, True)


@amd_builds
@host("radeon")
@pytest.mark.parametrize("bound", ["the GPU", "the process limit"])
def test_more_models_than_fit(driver, tmp_path, bound):
    driver.handle_workspace = 0
    left_behind(driver)
    if bound == "the GPU":
        driver.occupy(compute=driver.gpu.total - driver.gpu.held - 80 * MIB)
    else:
        ortrocm.set_process_limit(76 * MIB)
    sessions = []
    for shift, session in enumerate(wide_models(8, tmp_path)):
        sessions.append(session)
        assert_shifted(run(session, X), X, shift)
        assert sessions[0].loaded
        assert_shifted(run(sessions[0], X), X, 0)  # the one in use
    loaded = [number for number, session in enumerate(sessions) if session.loaded]
    assert loaded in ([0, 6, 7], [0, 5, 6, 7])

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for shift, session in [*enumerate(sessions)] * 2:
            assert_shifted(run(session, X), X, shift)
    assert ["over and over" in str(warning.message) for warning in caught] == [True]


@builds("rocm")
@host("radeon")
def test_24_models_of_128_mib_run_on_1_gib(driver, tmp_path):
    driver.skip_arithmetic = True
    driver.occupy(compute=driver.gpu.total - GIB)
    weights = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[1, 32 * MIB])
    weights.data_location = TensorProto.EXTERNAL
    weights.external_data.add(key="location", value="zeros")
    with (tmp_path / "zeros").open("wb") as file:
        file.truncate(128 * MIB)
    nodes = [helper.make_node("Gather", ["w", "i"], ["row"], axis=1)]
    nodes.append(helper.make_node("Mul", ["x", "row"], ["y"]))
    index = helper.make_tensor_value_info("i", TensorProto.INT64, [1])
    (tmp_path / "model.onnx").write_bytes(model(nodes, [1, 1], [weights], [index]))
    feed = {"x": np.ones((1, 1), np.float32), "i": np.zeros(1, np.int64)}

    sessions = []
    for _ in range(24):
        sessions.append(ortrocm.InferenceSession(tmp_path / "model.onnx"))
        sessions[-1].run(None, feed)
        assert sessions[-1].memory_usage().held >= 128 * MIB
        assert sessions[0].loaded
        sessions[0].run(None, feed)


@builds("rocm")
@host("radeon")
@pytest.mark.filterwarnings("ignore:Models are being loaded over and over")
def test_threads_take_turns_with_more_models_than_fit(driver, tmp_path):
    driver.handle_workspace = 0
    ortrocm.set_process_limit(48 * MIB)
    sessions = list(wide_models(6, tmp_path))

    def serve(seed):
        for shift in random.Random(seed).choices(range(len(sessions)), k=20):
            assert_shifted(run(sessions[shift], X), X, shift)

    in_threads(serve, 4)


@amd_builds
@sanitized
@host("radeon")
def test_a_run_takes_an_idle_models_memory_without_losing_its_own_model(driver, tmp_path):
    driver.handle_workspace = 0
    ortrocm.set_process_limit(60 * MIB)
    neighbours = list(wide_models(3, tmp_path))
    for neighbour in neighbours:
        run(neighbour, X)
    path = tmp_path / "in use.onnx"
    path.write_bytes(shifting(1))
    session = ortrocm.InferenceSession(path)
    path.write_bytes(b"")  # so that it cannot be loaded again
    assert_shifted(run(session, numbers(8)), numbers(8), 1)
    assert (neighbours[0].loaded, neighbours[2].loaded) == (False, True)


@builds("rocm")
@sanitized
@host("radeon")
def test_memory_goes_back_after_a_failed_run_or_when_an_output_is_dropped(driver, monkeypatch):
    monkeypatch.setattr(unloading, "TRIM_AFTER", 0.2)
    driver.handle_workspace, driver.skip_arithmetic = 0, True
    session = ortrocm.InferenceSession(shifting(1), memory_limit=30 * MIB)
    with pytest.raises(ortrocm.OutOfMemoryError):
        run(session, numbers(20))
    eventually(lambda: session.memory_usage().held == 0)

    bindings = [session.io_binding()]
    bindings[0].bind_cpu_input("x", numbers(8))
    bindings[0].bind_output("y", "cuda")
    session.run_with_iobinding(bindings[0])
    session.unload()
    time.sleep(0.5)  # past the last timer
    assert session.memory_usage().held >= 8 * MIB
    in_threads(lambda _: bindings.clear(), 1)
    eventually(lambda: session.memory_usage().held == 0)


@amd_builds
@host("radeon")
@pytest.mark.parametrize("allocator", ["ortrocm", "onnxruntime"])
def test_a_small_output_keeps_little_of_an_unloaded_models_memory(driver, allocator):
    session = ortrocm.InferenceSession(shifting(1), allocator=allocator)
    binding, small = session.io_binding(), numbers(0.1)
    binding.bind_cpu_input("x", small)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    run(session, numbers(32))
    session.unload()
    assert driver.gpu.allocated <= 4 * MIB
    assert_shifted(binding.copy_outputs_to_cpu()[0], small, 1)


@builds("migraphx")
@host("radeon")
def test_a_model_is_not_changed_by_a_touch_or_a_later_variable(tmp_path, monkeypatch):
    session = ortrocm.InferenceSession(save_with_external_weights(shifting(3), tmp_path / "m.onnx"))
    for number, file in enumerate(tmp_path.iterdir()):
        os.utime(file, (0, 0))
        x = numbers(0.01 * (number + 1))  # a new shape makes MIGraphX read the weights again
        assert_shifted(run(session, x), x, 3)

    monkeypatch.setenv("ORT_MIGRAPHX_FP16_ENABLE", "1")
    session.unload()
    assert session._sess.get_provider_options()[AMD]["migraphx_fp16_enable"] == "0"
    assert os.environ["ORT_MIGRAPHX_FP16_ENABLE"] == "1"


@builds("rocm")
@host("radeon")
def test_nothing_is_unloaded_in_vain(driver, tmp_path):
    driver.handle_workspace, driver.skip_arithmetic = 0, True
    ortrocm.set_process_limit(100 * MIB)
    neighbour, changed = wide_models(2, tmp_path)
    (tmp_path / "1.onnx").write_bytes(b"")
    with pytest.raises(ortrocm.OutOfMemoryError):
        run(ortrocm.InferenceSession(shifting(1), memory_limit=40 * MIB), numbers(25))
    session = ortrocm.InferenceSession(shifting(1))
    with pytest.raises(ortrocm.OutOfMemoryError):
        run(session, numbers(45))
    assert neighbour.loaded

    run(session, numbers(35))
    assert (neighbour.loaded, changed.loaded) == (False, True)


@builds("rocm")
@host("radeon")
def test_a_program_ends_while_timers_run():
    program = """
import atexit, sys, threading, ortrocm
from tests.models import chain, rows
atexit.register(lambda: print(sessions[0].run(None, rows())[0].sum()))
sessions = [ortrocm.InferenceSession(chain(), unload_after=n) for n in (0, 0.001, 3600)]
for session in sessions:
    session.run(None, rows())
for thread in threading.enumerate()[1:]:
    thread.join()
sys.excepthook = lambda *error: sessions  # they now outlive the builtins
"""
    result = support.run(sys.executable, "-c", program)
    assert (result.returncode, result.stdout, result.stderr) == (0, "496.0\n", "")


def test_a_cpu_session_has_nothing_to_unload():
    session = ortrocm.InferenceSession(shifting(1), providers=[CPU], unload_after=0, name="n")
    session.unload()
    assert session.loaded


def test_programs_keep_their_own_attributes():
    class Model(ortrocm.InferenceSession):
        def __init__(self):
            self.loaded = "not yet"
            super().__init__(shifting(1), onnxruntime.SessionOptions(), [CPU])

    assert Model().loaded == "not yet"


@amd_builds
@host("radeon")
def test_a_model_comes_back_only_once_its_last_copy_has_gone(driver, tmp_path, monkeypatch):
    """Two copies at once would evict a neighbour for memory that is about to be free."""
    driver.handle_workspace = 0
    (session,) = wide_models(1, tmp_path)
    run(session, X)
    freeing, has_run, free = threading.Event(), threading.Event(), LoadedModel._free

    def slow_free(model):
        freeing.set()
        has_run.wait(0.5)
        free(model)

    monkeypatch.setattr(LoadedModel, "_free", slow_free)
    threading.Thread(target=session.unload).start()
    freeing.wait()
    assert_shifted(run(session, X), X, 0)
    has_run.set()
    assert session.memory_usage().peak < 2 * 16 * MIB


@amd_builds
@host("radeon")
def test_no_neighbour_is_evicted_for_a_sessions_own_limit(driver, tmp_path):
    """The limit leaves less than the file's size, as it also does while blocks are going back."""
    driver.handle_workspace, driver.skip_arithmetic = 0, True
    (neighbour,) = wide_models(1, tmp_path)
    run(neighbour, X)
    described = onnx.load_from_string(shifting(1))
    described.doc_string = " " * 30 * MIB
    session = ortrocm.InferenceSession(described.SerializeToString(), memory_limit="32MiB")
    binding = session.io_binding()
    binding.bind_cpu_input("x", numbers(4))
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    kept = binding.get_outputs()
    del binding
    session.unload()
    run(session, numbers(0.01))
    assert neighbour.loaded
    assert session.memory_usage().held >= kept[0].numpy().nbytes


@amd_builds
@host("radeon")
@pytest.mark.parametrize("need", ["load", "run"])
def test_an_idle_arena_shrinks_before_its_model_is_evicted(driver, tmp_path, need):
    driver.skip_arithmetic, driver.handle_workspace = True, 0
    idle = ortrocm.InferenceSession(shifting(1), allocator="onnxruntime")
    run(idle, numbers(64))
    if need == "run":
        run(other := ortrocm.InferenceSession(shifting(2)), numbers(0.01))
    driver.occupy(compute=driver.gpu.total - driver.gpu.held - 4 * MIB)
    if need == "run":
        run(other, numbers(8))
    else:
        run(next(wide_models(1, tmp_path)), X)
    assert idle.loaded


@amd_builds
@host("radeon")
def test_no_finalizer_runs_in_the_midst_of_an_idle_unload():
    """It could wait for a lock of the next caller, who waits for that model to be freed."""
    session, collectors = ortrocm.InferenceSession(shifting(1), unload_after=0.1), set()
    gc.callbacks.append(lambda *_: collectors.add(threading.get_ident()))
    gc.set_threshold(1, 2**30, 2**30)
    run(session, numbers(0.01))
    eventually(lambda: not session.loaded and not session.memory_usage().held)
    eventually(gc.isenabled)
    assert collectors == {threading.get_ident()}
