"""Which allocator a session gets, and what it says about its decisions."""

import ctypes
import logging
import pickle
import threading

import numpy as np
import onnx
import onnxruntime
import pytest

import ortrocm
from ortrocm.sizes import MIB
from tests.differential import models
from tests.measure import inside
from tests.models import chain, mebibytes, rows
from tests.runs import options_with
from tests.simulator import clients
from tests.support import AMD, ROCM, amd_builds, builds, host, in_threads

pytestmark = host("radeon")
SHRINK = "memory.enable_memory_arena_shrinkage"


@pytest.fixture(autouse=True)
def tensors_alone(driver):
    driver.handle_workspace = 0
    onnxruntime.set_default_logger_severity(4)


def allocator_line(session):
    return next(line.strip() for line in str(session.plan).splitlines() if "allocator:" in line)


@amd_builds
def test_the_arena_can_be_asked_for_and_the_limit_still_holds(driver, monkeypatch):
    driver.skip_arithmetic = 1
    assert allocator_line(ortrocm.InferenceSession(chain())) == "allocator: ortrocm"
    monkeypatch.setenv("ORTROCM_ALLOCATOR", ' "OnnxRuntime" ')
    assert "ortrocm" in allocator_line(ortrocm.InferenceSession(chain(), allocator="ortrocm"))
    session = ortrocm.InferenceSession(chain(256), memory_limit="100MiB")
    assert allocator_line(session) == "allocator: onnxruntime, because ORTROCM_ALLOCATOR says so"
    for size in (1, 9, 3, 14):
        session.run(None, mebibytes(size))
    assert session.memory_usage().held == driver.gpu.allocated
    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run(None, mebibytes(60))
    session.run(None, mebibytes(14))
    held = driver.gpu.allocated
    session.trim()
    assert driver.gpu.allocated < held
    assert driver.gpu.allocated_peak <= 100 * MIB
    with pytest.raises(ValueError, match="allocator='arena' names no allocator"):
        ortrocm.InferenceSession(chain(), allocator="arena")


@builds("rocm")
def test_where_the_stream_rule_may_break_the_arena_is_kept(tmp_path):
    def line(model=None, options=None, **provider_options):
        providers = [(ROCM, provider_options)]
        return allocator_line(ortrocm.InferenceSession(model or chain(), options, providers))

    parallel = options_with(execution_mode=onnxruntime.ExecutionMode.ORT_PARALLEL)
    assert "ORT_PARALLEL" in line(options=parallel)
    assert "subgraph" in line(models.source("loop", tmp_path))
    assert "captured graph" in line(enable_hip_graph=1)
    assert "null stream" in line(tunable_op_enable=1)
    assert "arena_extend_strategy" in line(arena_extend_strategy="kSameAsRequested")
    stream = ctypes.c_void_p()
    assert clients.hip().hipStreamCreate(ctypes.byref(stream)) == 0
    assert "caller's stream" in line(has_user_compute_stream=1, user_compute_stream=stream.value)
    partitioned = options_with()
    partitioned.add_session_config_entry("session.node_partition_config_file", f"{tmp_path}/p")
    assert "several streams" in line(options=partitioned)
    tuned = onnx.load_from_string(chain())
    tuned.metadata_props.add(key="tuning_results", value="[]")
    assert "tuning results" in line(tuned.SerializeToString())
    reported = ortrocm.InferenceSession(chain()).get_provider_options()[ROCM]
    assert line(**reported) == "allocator: ortrocm"

    ort_format = str(tmp_path / "model.ort")
    saving = options_with(optimized_model_filepath=ort_format)
    onnxruntime.InferenceSession(chain(), saving, ["CPUExecutionProvider"])
    assert "not in ONNX's own format" in line(ort_format)


@amd_builds
def test_the_sessions_options_do_not_show_the_allocator():
    options = ortrocm.InferenceSession(chain(), options_with(logid="mine")).get_session_options()
    assert (options.logid, options.enable_mem_pattern) == ("mine", True)
    with pytest.raises(RuntimeError, match="use_env_allocators"):
        options.get_session_config_entry("session.use_env_allocators")
    assert allocator_line(ortrocm.InferenceSession(chain(), options)) == "allocator: ortrocm"


@amd_builds
def test_the_error_has_its_figures_and_names_who_holds_the_rest(driver):
    neighbour = ortrocm.InferenceSession(chain(1024, 4, batch=1))
    session = ortrocm.InferenceSession(chain(256), memory_limit="20MiB")
    driver.occupy(compute=1024 * MIB)
    with pytest.raises(ortrocm.OutOfMemoryError) as caught:
        session.run(None, mebibytes(30))
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.requested, error.limit) == (30 * MIB, 20 * MIB)
    assert error.held <= 4 * MIB
    assert error.free == pytest.approx(ortrocm.memory_info().free, abs=8 * MIB)
    assert f"no reservation, {neighbour.memory_usage().held // MIB} MiB held" in str(error)
    assert "other programs, the display and HIP itself: 1.1" in str(error)


@amd_builds
def test_each_decision_is_one_debug_line(caplog):
    caplog.set_level(logging.DEBUG, "ortrocm")
    session = ortrocm.InferenceSession(chain(256), memory_limit="20MiB")
    session.trim()
    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run(None, mebibytes(30))
    session.run(None, rows(1, 256))
    lines = [r.getMessage() for r in caplog.records if r.levelno == logging.DEBUG]
    for decision in (
        "goes on GPU 0",
        "limit: 20",
        "allocator: ortrocm",
        "Trim",
        "refused",
        "again",
    ):
        assert sum(decision in line for line in lines) == 1, (decision, lines)


@builds("rocm")
def test_runs_that_do_not_wait_for_their_stream_leave_no_block_unsafe(driver):
    driver.late_streams = 1
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    first, second = (ortrocm.InferenceSession(chain(256, layers)) for layers in (3, 4))
    x = rows(2048, 256)["x"]
    for _ in range(3):
        binding = first.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cuda")
        first.run_with_iobinding(binding, options)
        value = binding.get_outputs()[0]
        binding.clear_binding_inputs()
        second.run(None, {"x": -x})
        binding.synchronize_outputs()
        np.testing.assert_array_equal(value.numpy(), x)


@builds("rocm")
def test_a_run_that_asks_to_shrink_the_arena_can_still_be_terminated(driver):
    session = ortrocm.InferenceSession(chain(8, 100))
    options = onnxruntime.RunOptions()
    options.add_run_config_entry(SHRINK, "gpu:0")
    driver.gpu.gemm_us = 50_000
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate"):
        session.run(None, rows(), options)
    assert options.get_run_config_entry(SHRINK) == "gpu:0"


@amd_builds
def test_the_native_session_still_runs_when_it_is_used_directly(driver):
    with ortrocm.InferenceSession(chain(8, 3), providers=[AMD]) as session:
        session.run(None, rows())
        for _ in range(3):
            np.testing.assert_array_equal(session._sess.run(["y"], rows(), None)[0], rows()["x"])
    assert (driver.gpu.allocated, driver.bad_frees) == (0, 0)


@builds("rocm")
def test_threads_overlap_as_on_stock():
    """Each run waits, inside its call, until all are inside theirs."""
    session, everybody = ortrocm.InferenceSession(chain(256)), threading.Barrier(3, timeout=20)
    assert sorted(in_threads(lambda _: inside(session, everybody.wait), 3)) == [0, 1, 2]
