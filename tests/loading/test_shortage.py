"""What a session answers during a shortage and after it, and which errors are no shortage."""

import concurrent.futures
import contextlib
import functools
import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import ortrocm
from tests.differential import models
from tests.differential.models import COLUMNS, convolution, shift_matrix, shifting
from tests.runs import (
    WHILE_IT_LASTS,
    assert_shifted,
    images,
    leave_free,
    left_behind,
    numbers,
    run,
    run_bound,
    wait_until,
)
from tests.simulator.driver import HELD
from tests.simulator.hosts import MIB
from tests.support import AMD, CPU, amd_builds, builds, host, sanitized

pytestmark = [host("radeon"), pytest.mark.usefixtures("under_stress")]
convolutions = pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])


@amd_builds
@convolutions
@pytest.mark.parametrize("call", [run, run_bound])
def test_a_convolution_that_does_not_fit_fails_until_there_is_room(operator, call, driver):
    session = ortrocm.InferenceSession(convolution(operator))
    assert_shifted(call(session, images(2)), images(2))
    session.trim()
    leave_free(driver, 60 * MIB)  # enough for the input, but not for the output as well
    x = images(160)
    for _ in range(2):
        with pytest.raises(ortrocm.OutOfMemoryError):
            call(session, x)
    driver.occupy(compute=0)
    assert_shifted(call(session, x), x)


@amd_builds
@convolutions
def test_a_convolution_over_the_limit_fails_every_time(operator):
    session = ortrocm.InferenceSession(convolution(operator), memory_limit="60MiB")
    x = images(160)
    for batch in (2, 3):
        assert_shifted(run(session, images(batch)), images(batch))
        for _ in range(2):
            with pytest.raises(ortrocm.OutOfMemoryError):
                run(session, x)


@builds("rocm")
@convolutions
def test_runs_that_overlap_a_refusal_are_right(operator, driver):
    model = onnx.load_from_string(convolution(operator))
    model.graph.node[0].input[0] = "shifted"
    model.graph.node.insert(0, helper.make_node("MatMul", ["x", "shift"], ["shifted"]))
    model.graph.initializer.append(shift_matrix("shift", 1, COLUMNS))
    session = ortrocm.InferenceSession(model.SerializeToString())
    run(session, images(1))
    driver.gpu.gemms, driver.gpu.gemm_us = 0, HELD
    inputs = [images(12, seed) for seed in range(3)]
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        futures = [threads.submit(run, session, x) for x in inputs]
        # All are in their MatMul, so the next allocation is for the first one's convolution.
        wait_until(lambda: driver.gpu.gemms >= 3)
        driver.failing_allocation, driver.failures_in_a_row = 1, WHILE_IT_LASTS
        driver.gpu.gemm_us = 300_000
        wait_until(lambda: driver.failures_in_a_row < WHILE_IT_LASTS)
        concurrent.futures.wait(futures, timeout=0.1)  # for it to give up
        driver.failing_allocation = driver.gpu.gemm_us = 0
    refused = [f for f in futures if isinstance(f.exception(), ortrocm.OutOfMemoryError)]
    assert len(refused) < len(futures)
    for future, x in zip(futures, inputs, strict=True):
        if future not in refused:
            assert_shifted(future.result(), x, 1)


def endless_steps(folder):
    """Yields functions that load each kind of model, and check its answers as inputs grow."""
    state = {}

    def create(kind):
        state["session"] = ortrocm.InferenceSession(models.source(kind, folder))

    def check(kind, call, size):
        x = size.array(kind)
        assert_shifted(call(state["session"], x), x, models.SHIFTS[kind])

    for kind in itertools.cycle(models.KINDS):
        yield functools.partial(create, kind)
        for call, batch in ((run, 1), (run_bound, 5), (run, 10)):
            yield functools.partial(check, kind, call, models.Input(batch, 128))
        yield lambda: state.pop("session").close()


@amd_builds
@sanitized
@pytest.mark.parametrize("in_a_row", [1, WHILE_IT_LASTS], ids=["once", "lasting"])
@pytest.mark.parametrize("first", [1, 26, 51, 76])
def test_a_refusal_at_each_of_the_first_100_allocations(first, in_a_row, driver, tmp_path, alive):
    driver.handle_workspace = 32 * MIB
    baseline = left_behind(driver)
    for number in range(first, first + 25):
        alive()
        steps = endless_steps(tmp_path)
        driver.failing_allocation, driver.failures_in_a_row = number, in_a_row
        failed = []
        while driver.failing_allocation and driver.failures_in_a_row == in_a_row:
            assert not failed, "out of memory before the refusal"
            failed = [next(steps)]
            with contextlib.suppress(ortrocm.OutOfMemoryError):
                failed[0]()
                failed = []
        driver.failing_allocation = 0
        for step in [*failed, next(steps), next(steps)]:
            step()
        del failed, step, steps
        assert left_behind(driver) == baseline, f"a leak after allocation {number}"
    assert (driver.bad_frees, driver.host_spills) == (0, 0)


def error_of(session, feed):
    with pytest.raises(Exception, match="ONNXRuntimeError") as caught:
        session.run(None, feed)
    return caught.value


@builds("rocm")
@convolutions
@pytest.mark.parametrize("status", [5, 7])
def test_a_failed_algorithm_search_is_miopens_error(operator, status, driver):
    errors = []
    for library in (onnxruntime, ortrocm):
        driver.search_error = 0
        session = library.InferenceSession(convolution(operator), providers=[AMD])
        run(session, images(3))
        driver.search_error = status
        errors.append(error_of(session, {"x": images(2)}))
    assert type(errors[1]) is type(errors[0])
    assert f"MIOPEN failure {status}" in str(errors[1])


@amd_builds
def test_a_shortage_on_the_host_is_stocks_error_after_one_on_the_gpu(driver):
    model = onnx.load_from_string(shifting(1))
    model.graph.node.append(helper.make_node("HannWindow", ["size"], ["window"]))  # only on the CPU
    model.graph.input.append(helper.make_tensor_value_info("size", TensorProto.INT64, []))
    model.graph.output.append(helper.make_tensor_value_info("window", TensorProto.FLOAT, ["n"]))
    stock = onnxruntime.InferenceSession(model.SerializeToString(), providers=[AMD, CPU])
    session = ortrocm.InferenceSession(model.SerializeToString())
    session.run(None, {"x": numbers(0.01), "size": np.array(4)})
    leave_free(driver, 20 * MIB)
    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run(None, {"x": numbers(24), "size": np.array(4)})
    driver.occupy(compute=0)
    feed = {"x": numbers(0.01), "size": np.array(2**46)}  # more than a process can address
    error = error_of(session, feed)
    assert type(error) is type(error_of(stock, feed))
    assert "GPU" not in str(error)
