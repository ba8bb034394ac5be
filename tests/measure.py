"""Measures a workload's GPU memory, as the stand-in driver sees it."""

import onnxruntime

from tests.models import rows
from tests.simulator.clients import external_allocator

ROCM = "ROCMExecutionProvider"


def stock_session(model, **options):
    # With no options at all, a session inherits an earlier one's external allocator.
    return onnxruntime.InferenceSession(model, providers=[(ROCM, {"device_id": 0, **options})])


def uncached_session(model):
    """It holds live tensors only, so its peak is the workload's true need."""
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern = False
    return onnxruntime.InferenceSession(model, options, [(ROCM, external_allocator())])


def peaks(driver, make_session, model, feeds):
    """The most that the GPU held during each run."""
    driver.skip_arithmetic = 1
    assert driver.gpu.held == 0
    session = make_session(model)
    found = []
    for feed in feeds:
        driver.gpu.peak = driver.gpu.held
        session.run(None, feed)
        found.append(driver.gpu.peak)
    return found


def true_need(driver, model, feeds):
    return max(peaks(driver, uncached_session, model, feeds))


def inside(session, function):
    """Calls a function on a thread that is working for a session of `chain(256)`."""
    outcome = []

    class Feed(dict):
        def keys(self):
            outcome.append(function())
            return super().keys()

    session.run(None, Feed(rows(1, 256)))
    return outcome[0]
