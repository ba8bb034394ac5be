"""Measures a workload's GPU memory, as the stand-in driver sees it."""

import ctypes
import functools

import onnxruntime

from ortrocm.loading.runs import run_feed
from tests.models import rows
from tests.simulator.clients import client, external_allocator

ROCM = "ROCMExecutionProvider"


def stock_session(model, **options):
    # With no options at all, a session inherits an earlier one's external allocator.
    return onnxruntime.InferenceSession(model, providers=[(ROCM, {"device_id": 0, **options})])


def peaks(driver, make_session, model, feeds):
    """The most that the GPU held during each run, apart from HIP's own memory and workspaces."""
    driver.skip_arithmetic, driver.handle_workspace = 1, 0
    assert driver.gpu.allocated == 0
    session = make_session(model)
    found = []
    for feed in feeds:
        driver.gpu.reset_peaks()
        session.run(None, feed)
        found.append(driver.gpu.allocated_peak)
    return found


@functools.cache  # the provider keeps an external allocator for later sessions, so it must last
class LiveTensors:
    """An external allocator with no cache. It counts what is asked for, before any rounding."""

    def __init__(self):
        self.sizes, self.live, self.peak = {}, 0, 0
        self.callbacks = (
            ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(self.allocate),
            ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.release),
        )
        self.library = client()

    def allocate(self, size):
        pointer = self.library.client_allocate(size)
        self.sizes[pointer] = size
        self.live += size
        self.peak = max(self.peak, self.live)
        return pointer

    def release(self, pointer):
        self.live -= self.sizes.pop(pointer, 0)
        self.library.client_release(pointer)


def counted_session(model):
    """A stock session, and the count of its tensors, which all such sessions share."""
    tensors, options = LiveTensors(), onnxruntime.SessionOptions()
    options.enable_mem_pattern = False
    providers = [(ROCM, external_allocator(*tensors.callbacks))]
    return onnxruntime.InferenceSession(model, options, providers), tensors


def true_need(driver, model, feeds):
    """The peak of live tensor bytes, weights included."""
    driver.skip_arithmetic = 1
    session, tensors = counted_session(model)
    tensors.peak = tensors.live
    for feed in feeds:
        session.run(None, feed)
    return tensors.peak


def inside(session, function):
    """Calls a function on a thread that is working for a session of `chain(256)`."""
    outcome = []

    def call_and_run(model, *arguments):
        outcome.append(function())
        return model.run(*arguments)

    session._lifecycle.call(run_feed, call_and_run, None, rows(1, 256), None)
    return outcome[0]
