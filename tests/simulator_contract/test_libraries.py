"""The stand-in rocBLAS and MIOpen, under stock ONNX Runtime."""

import sys

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, RuntimeException

from tests.models import chain, rows
from tests.simulator.hosts import MIB
from tests.support import AMD, ROCM, amd_builds, builds, host, run

from .answers import WINDOW, assert_answers_as_the_cpu, network, noise, stock
from .gpu import on_both_hips


def one_by_one(operator):
    return network((operator, [(1, 1, 1, 1)], {}), rank=4)


@amd_builds
@on_both_hips
def test_products_and_convolutions_are_computed(real_hip, driver):
    driver.late_streams, driver.convolution_workspace = not real_hip, MIB
    products = network(("MatMul", [(5, 7)], {}), ("MatMul", [(2, 7, 3)], {}), rank=3)
    assert_answers_as_the_cpu(products, (2, 4, 5), (2, 1, 5))
    conv = ("Conv", [(6, 2, 3, 2), (6,)], WINDOW)
    transposed = ("ConvTranspose", [(6, 3, 3, 2), (6,)], WINDOW)
    images = network(conv, ("Relu", [], {}), transposed, rank=4)
    assert_answers_as_the_cpu(images, (2, 4, 7, 6), (1, 4, 5, 9))
    assert_answers_as_the_cpu(network(("Conv", [(2, 3, 4)], {}), rank=3), (2, 3, 9))


@builds("rocm")
@host("radeon")
def test_after_a_refusal_a_convolution_keeps_the_last_shapes_descriptors(driver):
    session, batch = stock(one_by_one("Conv")), {"x": noise(60, 1, 128, 128)}
    weight = session.run(None, {"x": np.ones((2, 1, 128, 128), np.float32)})[0].flat[0]
    driver.failing_allocation, driver.failures_in_a_row = 2, 1000  # the input fits
    with pytest.raises((Fail, RuntimeException), match="Conv node"):
        session.run(None, batch)
    driver.failing_allocation = 0
    right = (session.run(None, batch)[0] == weight * batch["x"]).all(axis=(1, 2, 3))
    assert right.tolist() == [True] * 2 + [False] * 58


@builds("rocm")
@host("radeon")
def test_the_algorithm_search_can_fail_and_can_want_a_workspace(driver):
    feed = {"x": noise(1, 1, 2, 2)}
    driver.search_error = 7
    for operator in ("Conv", "ConvTranspose"):
        with pytest.raises(Fail, match="MIOPEN failure 7: miopenStatusUnknownError"):
            stock(one_by_one(operator)).run(None, feed)
    driver.search_error, driver.convolution_workspace, driver.skip_arithmetic = 0, 500 * MIB, 1
    assert driver.gpu.allocated_peak < 500 * MIB
    stock(one_by_one("Conv")).run(None, feed)
    assert driver.gpu.allocated_peak > 500 * MIB


@amd_builds
@on_both_hips
def test_handles_take_workspaces_until_the_session_ends(real_hip, driver):
    def held_by_a_session():
        session = stock(chain())
        session.run(None, rows())
        return driver.gpu.held

    with_workspaces = held_by_a_session()
    driver.handle_workspace = 0
    # The ROCm provider has hipBLAS and MIOpen handles for the thread, and again for its stream.
    handles = 4 if AMD == ROCM else 1
    assert with_workspaces - held_by_a_session() == handles * 32 * MIB


@amd_builds
@host("radeon")
def test_a_refused_workspace_ends_the_process(driver):
    driver.occupy(compute=driver.gpu.total - 20 * MIB)
    code = f"from {__name__} import *; stock(chain()).run(None, rows())"
    result = run(sys.executable, "-c", code)
    assert result.returncode == 1
    assert result.stderr.endswith("a handle's workspace of 33554432 bytes was refused\n")
