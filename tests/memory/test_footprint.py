"""What the allocator takes from the driver, in the cases that are hardest for it."""

import contextlib

import pytest

import ortrocm
from tests.models import blank_rows, chain, minilm, tokens
from tests.runs import leave_free, start_hip
from tests.simulator.hosts import GIB
from tests.support import builds, host

pytestmark = [builds("rocm"), host("radeon")]


def calls_in(driver, session, feed, runs):
    before = driver.gpu.allocations + driver.gpu.frees
    for _ in range(runs):
        session.run(None, feed)
    return driver.gpu.allocations + driver.gpu.frees - before


def test_steady_runs_of_minilm_do_not_call_the_driver(driver):
    """These shapes' small tensors and slabs together are a page or two over the need."""
    driver.skip_arithmetic, steady = 1, {}
    for shape in ((2, 96), (4, 64), (1, 384)):
        with ortrocm.InferenceSession(minilm()) as session:
            calls_in(driver, session, tokens(*shape), runs=3)
            steady[shape] = calls_in(driver, session, tokens(*shape), runs=5)
    assert steady == dict.fromkeys(steady, 0)


@pytest.mark.parametrize("kept", ["outputs", "inputs"])
def test_tensors_just_over_a_mebibyte_do_not_take_a_page_each(kept, driver):
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    start_hip()
    leave_free(driver, GIB)
    session, tensors = ortrocm.InferenceSession(chain(256)), []
    with contextlib.suppress(ortrocm.OutOfMemoryError):
        while len(tensors) < 1000:
            binding = session.io_binding()
            binding.bind_cpu_input("x", blank_rows(1100, 256)["x"])
            if kept == "outputs":
                binding.bind_output("y", "cuda")
                session.run_with_iobinding(binding)
                binding.clear_binding_inputs()
            tensors.append(binding)
    assert 900 <= len(tensors) <= GIB // (1100 * 1024)
