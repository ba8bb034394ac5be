"""Limits, and what happens at them."""

import contextlib
import functools
import pickle
import queue

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

import ortrocm
from ortrocm.sizes import GIB, MIB
from tests import measure, models
from tests.models import WORKLOADS, chain, mebibytes, rows, workload
from tests.simulator import clients
from tests.support import (
    AMD,
    NO_GUARD,
    ROCM,
    amd_builds,
    builds,
    card_file,
    host,
    in_threads,
    sanitized,
    with_and_without_guard,
)


@pytest.fixture(autouse=True)
def tensors_alone(driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0


@builds("rocm")
@with_and_without_guard
@pytest.mark.parametrize("name", WORKLOADS)
def test_a_limit_does_not_break_a_job_that_fits(name, guarded, driver):
    job = workload(name)
    limit = int(1.15 * measure.true_need(driver, *job))
    limited = functools.partial(ortrocm.InferenceSession, memory_limit=limit)
    assert max(measure.peaks(driver, limited, *job)) <= limit
    with pytest.raises((Fail, RuntimeException), match="smaller than requested"):
        measure.peaks(driver, functools.partial(measure.stock_session, gpu_mem_limit=limit), *job)


@builds("rocm")
@host("radeon")
@pytest.mark.parametrize("name", WORKLOADS)
def test_with_no_limit_given(name, driver):
    model, feeds = workload(name)
    peak = max(measure.peaks(driver, ortrocm.InferenceSession, model, feeds))
    stock = max(measure.peaks(driver, measure.stock_session, model, feeds))
    assert peak <= 1.15 * measure.true_need(driver, model, feeds) < stock


@builds("rocm")
@host("radeon")
@pytest.mark.parametrize("name", WORKLOADS)
def test_no_driver_allocation_once_shapes_have_repeated(name, driver):
    model, feeds = workload(name)
    session = ortrocm.InferenceSession(model)
    counts = []
    for _ in range(3):
        for feed in feeds:
            session.run(None, feed)
        counts.append(driver.gpu.allocations + driver.gpu.frees)
    assert counts[0] + 50 >= counts[1] == counts[2]


def expanding_model():
    """Its memory depends on the value of `shape`, which its inputs' shapes do not show."""
    nodes = [
        helper.make_node("Expand", ["x", "shape"], ["wide"]),
        helper.make_node("Relu", ["wide"], ["y"]),
    ]
    shape = helper.make_tensor_value_info("shape", helper.TensorProto.INT64, [2])
    return models.model(nodes, [None, 256], inputs=[shape])


@builds("rocm")
@host("radeon")
def test_memory_that_grows_with_values_does_not_pile_up(driver):
    feeds = [{**rows(1, 256), "shape": np.array([n * 10240, 256])} for n in range(1, 31)]
    peak = max(measure.peaks(driver, ortrocm.InferenceSession, expanding_model(), feeds))
    assert peak <= max(measure.peaks(driver, measure.stock_session, expanding_model(), feeds))


@builds("rocm")
@host("radeon")
def test_a_users_own_strategy_brings_stocks_arena_back(driver):
    providers = [(ROCM, {"arena_extend_strategy": "kNextPowerOfTwo"})]
    ours = functools.partial(ortrocm.InferenceSession, providers=providers, memory_limit="8GiB")
    job = workload("matmul_growing")
    assert measure.peaks(driver, ours, *job) == measure.peaks(driver, measure.stock_session, *job)


@builds("rocm")
@host("radeon")
def test_a_session_that_captures_graphs_is_never_trimmed(driver):
    session = ortrocm.InferenceSession(chain(256), providers=[(ROCM, {"enable_hip_graph": True})])
    session.run(None, mebibytes(8))
    held = driver.gpu.allocated
    session.trim()
    assert driver.gpu.allocated == held > 16 * MIB


@amd_builds
@host("radeon")
@pytest.mark.parametrize("method", ["run", "run_with_ort_values", "run_with_iobinding"])
def test_out_of_memory_explains_itself_and_leaves_the_session_usable(method, driver):
    session = ortrocm.InferenceSession(chain(256), memory_limit="100MiB")

    def call(feed):
        if method == "run_with_iobinding":
            binding = session.io_binding()
            binding.bind_cpu_input("x", feed["x"])
            binding.bind_output("y")
            return session.run_with_iobinding(binding)
        if method == "run_with_ort_values":
            feed = {"x": onnxruntime.OrtValue.ortvalue_from_numpy(feed["x"])}
        return getattr(session, method)(None, feed)

    for size in (200, 60, 60):  # the input alone is too large; then what is made from it is
        with pytest.raises(ortrocm.OutOfMemoryError) as caught:
            call(mebibytes(size))
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, Fail)
        assert isinstance(error, RuntimeException)
        for part in ("GPU 0 (AMD", "limit: 100 MiB", "free of 16 GiB", "Try a", "Runtime said: "):
            assert part in str(error)
        assert f"request: {size} MiB" in str(error) or (AMD != ROCM and size == 60)
        del caught
    call(mebibytes(4))
    assert session.get_providers()[0] == AMD
    assert driver.gpu.allocated_peak <= 100 * MIB
    assert driver.host_spills == 0


@amd_builds
@with_and_without_guard
def test_another_program_filling_the_gpu_is_out_of_memory_too(guarded, driver):
    session = ortrocm.InferenceSession(chain(256))
    driver.occupy(compute=16 * GIB - driver.gpu.held - 50 * MIB)
    with pytest.raises(ortrocm.OutOfMemoryError, match=r"GPU memory: \d+(\.\d+)? MiB free"):
        session.run(None, mebibytes(100))
    assert clients.hip().hipPeekAtLastError() == 0
    session.run(None, mebibytes(1))


@amd_builds
@host("radeon")
def test_weights_that_do_not_fit(driver):
    with pytest.raises(ortrocm.OutOfMemoryError, match="limit: 10 MiB") as caught:
        ortrocm.InferenceSession(chain(1024, 4, batch=1), memory_limit="10MiB")
    assert driver.gpu.allocated == 0, f"{caught.value!r} keeps memory"


@amd_builds
@host("radeon")
def test_a_full_gpu_is_not_mistaken_for_no_limit(driver):
    driver.occupy(compute=16 * GIB)
    with pytest.raises(ortrocm.OutOfMemoryError, match="0 B free of 16 GiB"):
        ortrocm.InferenceSession(chain()).run(None, rows())  # MIGraphX allocates in the first run


@builds("rocm")
@host("radeon")
def test_a_request_far_above_the_gpus_size_is_called_a_provider_fault():
    session = ortrocm.InferenceSession(expanding_model())
    with pytest.raises(
        ortrocm.OutOfMemoryError, match=r"(?s)request: 1 TiB.*fault in the provider"
    ):
        session.run(None, {**rows(1, 256), "shape": np.array([2**30, 256])})


@builds("rocm")
@host("radeon")
@pytest.mark.parametrize("in_place", [False, True])
def test_a_bound_run_is_repeated_unless_it_may_have_written_over_its_input(in_place, driver):
    driver.skip_arithmetic = 0
    x = rows(2048, 256)["x"]
    session = ortrocm.InferenceSession(chain(256, 3))
    binding, value = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy(x, "cuda")
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value) if in_place else binding.bind_output("y")
    session.run(None, rows(1, 256))
    session.trim()
    driver.gpu.gemms, driver.failing_allocation = 0, 2  # after the first MatMul
    if in_place:
        with pytest.raises(ortrocm.OutOfMemoryError):
            session.run_with_iobinding(binding)
        assert driver.gpu.gemms == 1
    else:
        session.run_with_iobinding(binding)
        assert (binding.copy_outputs_to_cpu()[0] == x).all()
        assert driver.gpu.gemms == 1 + 3


@builds("rocm")
@host("radeon")
def test_threads_that_fit_only_one_at_a_time_all_complete(driver):
    session = ortrocm.InferenceSession(chain(256, 2), memory_limit="100MiB")
    driver.gpu.gemm_us = 2000
    in_threads(lambda _: [session.run(None, mebibytes(30)) for _ in range(10)], 4)
    assert driver.gpu.allocated_peak <= 100 * MIB


@amd_builds
@host("radeon")
@pytest.mark.parametrize(
    "how",
    [
        "run_async",
        "parallel mode",
    ],
)
@sanitized
def test_the_limit_holds_on_other_threads(how, driver):
    options = onnxruntime.SessionOptions()
    options.execution_mode = onnxruntime.ExecutionMode.ORT_PARALLEL
    options.inter_op_num_threads = 4
    nodes = [
        helper.make_node("Sinh", ["x"], ["s"]),  # the ROCm provider leaves it to the CPU
        helper.make_node("Relu", ["s"], ["y"]),
    ]
    model = chain(256) if how == "run_async" else models.model(nodes, ["batch", 256])
    session = ortrocm.InferenceSession(model, options, memory_limit="100MiB")
    replies = queue.Queue()
    for size in (4, 200):
        session.run_async(None, mebibytes(size), lambda *reply: replies.put(reply[2]), None)
        assert ("Out of memory" in replies.get(timeout=60)) == (size == 200)
        assert session.memory_usage().held == driver.gpu.allocated
    assert 8 * MIB <= session.memory_usage().peak == driver.gpu.allocated_peak <= 100 * MIB


@amd_builds
@host("radeon")
def test_a_limit_above_what_is_free_stays_and_the_plan_says_so(driver):
    driver.occupy(graphics=12 * GIB)
    session = ortrocm.InferenceSession(chain(), memory_limit="50%")
    assert session.plan.limit == 8 * GIB
    assert "50% of 16 GiB = 8 GiB (memory_limit); for now the GPU has only" in str(session.plan)


@builds("rocm")
@host("radeon")
def test_unreadable_memory_warns_and_applies_only_bytes(driver):
    driver.mem_info_error = 1
    card_file("mem_info_vram_used").unlink()
    for limit, expected in (("1GiB", GIB), ("50%", None), ("auto", None)):
        with pytest.warns(RuntimeWarning, match="Cannot read the memory"):
            session = ortrocm.InferenceSession(chain(), memory_limit=limit)
        assert (session.plan.limit, session.plan.enforced) == (expected, bool(expected))


@amd_builds
@host("radeon", env=NO_GUARD)
def test_without_the_guard_enforced_tells_the_truth(driver, recwarn):
    session = ortrocm.InferenceSession(chain(256, 3), memory_limit="100MiB")
    with contextlib.suppress(ortrocm.OutOfMemoryError):
        session.run(None, mebibytes(40))
    assert session.plan.enforced == (driver.gpu.allocated_peak <= 100 * MIB) == (AMD == ROCM)
    assert len(recwarn) == (AMD != ROCM)


@builds("rocm")
@host("radeon")
def test_an_external_allocator_is_not_claimed_as_enforced():
    providers = [(ROCM, clients.external_allocator())]
    with pytest.warns(RuntimeWarning, match="not enforced: gpu_external_alloc"):
        session = ortrocm.InferenceSession(chain(256), providers=providers, memory_limit="2MiB")
    session.run(None, mebibytes(8))
    assert not session.plan.enforced


@amd_builds
@host("radeon")
def test_a_binding_survives_a_copy_that_does_not_fit(driver):
    driver.skip_arithmetic = 0
    session = ortrocm.InferenceSession(chain(256), memory_limit="16MiB")
    binding = session.io_binding()
    binding.bind_output("y")
    for _ in range(2):
        with pytest.raises(ortrocm.OutOfMemoryError):
            binding.bind_cpu_input("x", mebibytes(32)["x"])
    with pytest.raises(RuntimeError, match=r"(?i)input|must contain a constructed tensor"):
        session.run_with_iobinding(binding)
    binding.bind_cpu_input("x", rows(2, 256)["x"])
    session.run_with_iobinding(binding)
    assert (binding.copy_outputs_to_cpu()[0] == rows(2, 256)["x"]).all()
