"""Repeated runs take the native lane. They must still get all that the first one gets."""

import threading

import numpy as np
import pytest

import ortrocm
from ortrocm.runtime.arena import input_size
from ortrocm.runtime.gate import Gate, plain_call
from tests.models import chain, mebibytes
from tests.support import builds, host, sanitized

ANY = 2**64 - 1


@builds("rocm")
@host("radeon")
@sanitized
def test_it_measures_inputs_as_the_arena_does():
    gate = Gate()
    for shapes in ([()], [(0, 3)], [(7,)], [(2, 5, 3), (4, 1), ()]):
        feed = {str(shape): np.zeros(shape) for shape in shapes}
        size = input_size(feed.values())
        gate.lane.open(plain_call, size, size, ANY, None)
        assert gate.take_lane(abs, (-3,), feed) == 3
        assert gate.take_lane(abs, (-3,), {**feed, "more": np.zeros(1)}) is NotImplemented
        assert gate.take_lane(abs, (-3,), {**feed, "list": []}) is NotImplemented


def test_a_run_in_the_lane_is_inside_the_gate():
    gate, order, entered = Gate(), [], threading.Event()

    def slow():
        entered.set()
        while not gate._owners:
            pass
        assert gate.take_lane(abs, (1,), {}) is NotImplemented
        order.append("run")

    gate.lane.open(plain_call, 0, ANY, ANY, None)
    thread = threading.Thread(target=gate.take_lane, args=(slow, (), {}))
    thread.start()
    entered.wait()
    assert not gate.enter_if_idle()
    with gate.alone():
        order.append("alone")
    thread.join()
    assert order == ["run", "alone"]
    assert gate.take_lane(abs, (1,), {}) is NotImplemented


@builds("rocm")
@host("radeon")
@sanitized
def test_a_failure_in_the_lane_is_recovered_from_or_raised_once(driver):
    driver.skip_arithmetic = 1
    session = ortrocm.InferenceSession(chain(256))
    feed = mebibytes(1)
    session.run(None, feed)
    binding = session.io_binding()
    binding.bind_cpu_input("x", feed["x"])  # takes a cached block, so the next run must allocate
    driver.failing_allocation, driver.failures_in_a_row = 1, 1000
    with pytest.raises(ortrocm.OutOfMemoryError):
        session.run(None, feed)
    driver.failing_allocation = 0
    session.run(None, feed)

    before, driver.blas_error = driver.bytes_to_device, 6
    with pytest.raises(Exception, match="ROCBLAS failure 6"):
        session.run(None, feed)
    assert driver.bytes_to_device - before == feed["x"].nbytes
