"""Our allocator serves MIGraphX's inputs and outputs, built in and as a plugin."""

import numpy as np

import ortrocm
from tests.models import chain, rows
from tests.providers.plugin.footprint import WORKLOADS, Workload
from tests.support import builds, host

pytestmark = [builds("migraphx", "plugin"), host("radeon")]


def test_the_peak_is_close_to_the_need(driver, tmp_path, monkeypatch):
    """While a child compiles, the session's own program stays, so that its runs can go on."""
    monkeypatch.setenv("ORTROCM_CACHE_DIR", str(tmp_path))
    for name, workload in WORKLOADS.items():
        compiling, cached = (workload.peak(driver, ortrocm.InferenceSession) for _ in range(2))
        assert compiling <= 1.1 * workload.need + workload.program, name
        assert 1 <= cached / workload.need <= 1.1, name
    assert (driver.gpu.allocated, driver.bad_frees) == (0, 0)


@builds("migraphx")
def test_creating_a_model_with_an_open_batch_takes_no_more_than_running_it(driver):
    """Up to 1.23 only a second load shows where nodes went, and its arena would take 256 MiB."""
    workload = Workload(2048, 10, [1])
    assert 1 <= workload.peak(driver, ortrocm.InferenceSession) / workload.need <= 1.1


def test_steady_runs_make_no_driver_call(driver):
    session, feed = ortrocm.InferenceSession(chain(64, 3)), rows(10_000, 64)
    for _ in range(2):
        session.run(None, feed)
    calls = driver.gpu.allocations, driver.gpu.frees
    for _ in range(10):
        np.testing.assert_array_equal(session.run(None, feed)[0], feed["x"])
    assert (driver.gpu.allocations, driver.gpu.frees) == calls
